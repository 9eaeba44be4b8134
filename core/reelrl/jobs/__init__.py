"""The RL loop, evaluation and checkpoints. `checks` and `resume` import no torch, so that bad input fails at once."""
