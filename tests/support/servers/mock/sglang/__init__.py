"""Stands in for SGLang in the quick suite."""
