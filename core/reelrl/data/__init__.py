"""Read data sets in any supported layout, and serve them as Questions in a resumable order."""
