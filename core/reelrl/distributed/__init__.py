"""Connect the ranks of a run, and run collectives among them."""
