"""What the measuring stages share: tokenizing, windows, references, scores and statistics."""
