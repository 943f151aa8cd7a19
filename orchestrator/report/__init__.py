"""Showing a run: `compose` makes a `Document`, and `formats` write it. Nothing here imports torch or Ray."""
