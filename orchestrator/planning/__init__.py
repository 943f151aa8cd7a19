"""Which cells a sweep has, and which of them are already cached. Nothing here imports torch or Ray."""
