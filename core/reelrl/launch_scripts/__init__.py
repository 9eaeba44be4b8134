"""Translate the launch scripts of verl and EasyR1 into reelrl settings. Neither trainer needs to be installed."""
