"""Pure functions from a receipt to text."""
