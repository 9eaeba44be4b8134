"""Run Harbor's agents on its tasks. The `worker` package runs in Harbor's own Python, and the rest in the trainer."""
