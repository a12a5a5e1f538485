"""From a Hugging Face folder to a GGUF: config, vocabulary, weights, or an outside converter."""
