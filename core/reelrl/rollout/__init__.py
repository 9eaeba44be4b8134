"""From questions to scored groups of episodes."""
