"""Prints messages, progress and plans in the terminal."""
