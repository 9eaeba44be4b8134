"""Find problems in the settings, the data and the machine before a job spends time on them."""
