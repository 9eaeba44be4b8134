"""From a verl launch command to our settings. Nothing in the command is run, and verl is not needed."""
