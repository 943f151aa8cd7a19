"""The spaces that embeddings live in, behind one interface."""
