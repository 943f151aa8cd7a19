"""The data that a method is fitted on: a cell's settings and embeddings, and its points in the cell's geometry."""
