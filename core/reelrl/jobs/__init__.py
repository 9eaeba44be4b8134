"""Assemble the parts into the jobs `train`, `sft`, `eval` and `export`. The training loop is in `loop.py`."""
