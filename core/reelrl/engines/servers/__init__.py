"""Sample from vLLM and SGLang servers, and keep their weights in sync with the trainer's."""
