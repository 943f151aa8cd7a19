"""Finding and reading files of weights."""
