"""Speed, as ratios to baselines that are measured in the same run. Run each as `python -m benchmarks.NAME`."""
