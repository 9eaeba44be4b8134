"""This package stores a run's metrics, trajectories and checkpoints, and uploads them to trackers and buckets."""
