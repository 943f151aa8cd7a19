"""Sources, which supply one model's embeddings of one dataset and the cache keys that identify them.

Nothing in this package imports torch or Ray.
"""
