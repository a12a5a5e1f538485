"""What runs outside this process: the watchdog and the engines."""

MAX_SEQUENCES = 256
"""That llama.cpp decodes together, embedded or as a server."""
