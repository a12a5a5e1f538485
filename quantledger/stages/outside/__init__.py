"""Running programs that are not ours: the user's engines, and llama.cpp's tools."""
