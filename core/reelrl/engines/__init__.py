"""Engines generate tokens, in the training process or on vLLM and SGLang servers."""
