"""Run episodes concurrently against an engine and an environment, and collect them into groups."""
