"""reelrl trains vision-language models with reinforcement learning on mixed image and video data."""
