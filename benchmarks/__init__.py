"""Speed, as ratios to baselines that are measured in the same run. Run each as `python -m benchmarks.NAME`."""

import os

from orchestrator.ray_options import WORKER_ENVIRONMENT

os.environ.update(WORKER_ENVIRONMENT)  # what runs in this process is to run as in a worker
