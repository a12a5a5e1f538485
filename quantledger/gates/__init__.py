"""Verdicts: pure functions of records and digests. No I/O."""
