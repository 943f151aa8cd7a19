"""Writes and reads a run's folder: `metrics.parquet`, `run.json` and the files beside them."""
