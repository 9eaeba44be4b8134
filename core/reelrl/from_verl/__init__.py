"""Translate a verl launch command into reelrl settings. Nothing in the command is run, and verl is not needed."""
