"""Sampling from vLLM and SGLang servers, which follow the trainer's weights."""
