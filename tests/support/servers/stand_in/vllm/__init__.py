"""SGLang imports one function from vLLM on CPU, and never calls it."""
