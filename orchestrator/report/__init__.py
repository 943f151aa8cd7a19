"""Reports on a run: `compose` builds a `Document`, and `formats` renders it. Nothing here imports torch or Ray."""
