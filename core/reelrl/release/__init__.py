"""Pack, verify, fetch, unpack and fix a release. Nothing here depends on training, so any trainer can be packed."""
