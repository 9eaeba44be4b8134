"""Find the trainer's arguments in a shell script, by reading it or by letting bash run it."""
