"""Readers and writers for the files that users bring and that stages exchange."""
