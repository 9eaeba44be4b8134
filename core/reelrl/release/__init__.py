"""Pack, verify, fetch, unpack and fix a release. Knows nothing of training, so it can carry any trainer's source."""
