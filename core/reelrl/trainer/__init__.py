"""Own the weights and the optimizer, on one rank or sharded over many, and run micro-batches through them."""
