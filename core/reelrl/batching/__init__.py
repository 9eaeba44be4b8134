"""Pack episodes into flat micro-batches, in which a shared prefix appears once.

Shapes: T tokens that the model runs, L sampled tokens that carry a loss.
"""
