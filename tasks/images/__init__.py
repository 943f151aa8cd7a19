"""Image files: checking them, decoding them, and shaping them for a model. Nothing here imports torch."""
