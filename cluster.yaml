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

# The project is copied to each host and installed there, by a Python of 3.11 or later that is the same on all.
file_mounts:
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

setup_commands:
  - mkdir -p ~/orch/data
  - test -d ~/orch/venv || python3 -m venv ~/orch/venv
  - ~/orch/venv/bin/pip install --quiet ~/orch/src
  # `ray down` and `ray attach` look for `ray` on the PATH.
  - grep -qs orch/venv/bin ~/.bashrc || echo 'export PATH="$PATH:$HOME/orch/venv/bin"' >> ~/.bashrc

# ORCH_DATA is the folder of the datasets, which only the head needs. Jobs and workers inherit what is set here.
# The launcher would limit every process to one thread, so OMP_NUM_THREADS is unset.
# With Ray's newer autoscaler, the local provider's workers never join.
head_start_ray_commands:
  - ~/orch/venv/bin/ray stop
  - >-
    . ~/orch/venv/bin/activate; unset OMP_NUM_THREADS; ulimit -n "$(ulimit -Hn)";
    export ORCH_DATA=~/orch/data RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/;
    RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ~/orch/venv/bin/ray stop
  - >-
    . ~/orch/venv/bin/activate; unset OMP_NUM_THREADS; ulimit -n "$(ulimit -Hn)";
    ray start --address=$RAY_HEAD_IP:6379
