"""Checking image files, decoding them, and preprocessing them for a model. Nothing here imports torch."""
