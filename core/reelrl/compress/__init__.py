"""Compress gradients between replicas and activations between stages, through the trainer's hooks."""
