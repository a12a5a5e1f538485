"""The typed values that cross module boundaries. Imports nothing else of ours."""
