"""Send the servers only the weights that changed. The receiving side needs no torch."""
