"""Fitting a cell's methods, choosing their settings on validation data, and evaluating or saving the result."""
