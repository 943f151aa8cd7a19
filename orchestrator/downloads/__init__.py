"""Downloading and unpacking the benchmark datasets."""
