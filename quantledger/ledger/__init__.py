"""Hashing, environment capture, the hash-chained store, and signing."""
