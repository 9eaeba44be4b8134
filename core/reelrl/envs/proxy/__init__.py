"""Speak OpenAI's chat completions, so that an unmodified agent can be the environment of an episode."""

from reelrl.envs.proxy.episodes import ChatProxy

__all__ = ["ChatProxy"]
