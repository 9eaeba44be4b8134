"""What a run stores: its folder, checkpoints and trajectories, and their uploads."""
