# A lab's own GPU machines, over SSH. Fill in what starts with YOUR_, and run `ray up cluster.yaml` in this folder.
# The manual's page on clusters has the rest.
cluster_name: orch

provider:
  type: local
  head_ip: YOUR_GPU_HOST
  worker_ips: []  # more hosts, as the head reaches them

auth:
  ssh_user: YOUR_USER
  # Ray copies this key to the head and leaves it there, so make one for the purpose.
  ssh_private_key: ~/.ssh/orch

# The project is copied to each host and installed there.
file_mounts:
  ~/orch/setup: orchestrator/bundled/setup
  ~/orch/src/pyproject.toml: pyproject.toml
  ~/orch/src/README.md: README.md
  ~/orch/src/orchestrator: orchestrator
  ~/orch/src/tasks: tasks
  # The package links to these.
  ~/orch/src/sweeps: sweeps
  ~/orch/src/results/published.csv: results/published.csv
  ~/orch/src/cluster.yaml: cluster.yaml
  ~/orch/src/cluster.aws.yaml: cluster.aws.yaml
rsync_exclude: [__pycache__]

setup_commands: []
# The head's Python, which must be 3.11 or later, decides: each worker installs with the same minor version.
# To choose another, replace python3 below. What a plug-in needs goes at the end of both lines.
head_setup_commands:
  - bash ~/orch/setup/install.sh python3 ~/orch/src
worker_setup_commands:
  - bash ~/orch/setup/install.sh same-as-head ~/orch/src
# ORCH_DATA is the folder of the datasets, which only the head needs. Jobs and workers inherit what is set here.
# With Ray's newer autoscaler, the local provider's workers never join.
head_start_ray_commands:
  - ~/orch/venv/bin/ray stop
  - >-
    . ~/orch/setup/environment.sh;
    export ORCH_DATA=~/orch/data RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/;
    RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ~/orch/venv/bin/ray stop
  - >-
    . ~/orch/setup/environment.sh;
    ray start --address=$RAY_HEAD_IP:6379
