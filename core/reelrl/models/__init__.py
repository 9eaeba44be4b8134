"""Load models, and turn micro-batches into log-probs.

Shapes: B rows, T tokens that the model runs, L tokens that carry a loss, H hidden size, V vocabulary.
"""
