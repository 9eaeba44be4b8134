"""This package runs in Harbor's Python, so it imports only Harbor, its dependencies and the standard library."""
