"""This package evaluates recorded runs: it gives a verdict, writes a report, bundles them and reproduces them."""
