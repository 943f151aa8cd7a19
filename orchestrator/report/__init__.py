"""Showing a run. Nothing here imports torch or Ray."""
