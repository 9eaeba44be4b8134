"""Run a training step at full size without a GPU or weights, on `meta` tensors and a fake process group."""
