"""Model families, and their log-probs on the shared-prefix and plain paths.

Shapes: B sequences, P prompt tokens, T reply tokens, N tokens in all, H hidden size, V vocabulary.
"""
