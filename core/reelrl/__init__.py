"""Reinforcement learning for vision-language models on mixed image and video data."""
