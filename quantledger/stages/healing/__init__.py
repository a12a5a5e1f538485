"""Healing: one pass over the reference, with a teacher and a student stream in one batch."""
