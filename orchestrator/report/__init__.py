"""Reports on a run: `compose` builds a `Document`, and `rendering` writes it. Nothing here imports torch or Ray."""
