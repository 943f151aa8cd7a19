"""One cell of the grid: fit once, then evaluate every method and world."""
