"""Euclidean, spherical and hyperbolic geometry, behind one interface."""
