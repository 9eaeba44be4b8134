"""From users' rows to Questions, in a resumable order."""
