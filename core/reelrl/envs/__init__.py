"""Environments answer the model and give each episode its reward. Nothing here imports torch."""
