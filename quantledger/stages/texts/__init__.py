"""Text that is made at run time: sampled from a model, or taken from Python's own library."""
