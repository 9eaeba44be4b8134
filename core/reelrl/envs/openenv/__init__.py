"""OpenEnv, both ways: episodes against a server, and our own questions as one. Only `player` needs torch."""
