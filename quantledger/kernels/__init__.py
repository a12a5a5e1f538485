"""Arithmetic on arrays. No files, no ledger."""
