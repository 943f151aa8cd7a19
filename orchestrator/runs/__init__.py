"""A run's folder: `metrics.parquet` and `run.json`."""
