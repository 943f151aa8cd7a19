# AWS: a head that holds the data, and GPU spot workers that start when a sweep needs them and stop when idle.
# This file passes Ray's validation, but has never been launched. It needs `pip install boto3` and AWS credentials.
# Fill in what starts with YOUR_, and run `ray up cluster.aws.yaml` in this folder.
cluster_name: orch
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  # `ray down` then stops the head rather than deleting it, so its data, caches and results stay, and so does its disk's bill.
  cache_stopped_nodes: true

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 8}
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: &image YOUR_IMAGE  # an Ubuntu 24.04 Deep Learning Base AMI of your region, which has NVIDIA's driver
      # A group that admits SSH from your address, and everything from itself. The dashboard is reached through SSH.
      # The group that Ray would make opens SSH to the whole internet, whatever rules are added to it.
      SecurityGroupIds: &groups [YOUR_SECURITY_GROUP]
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}]
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      ImageId: *image
      SecurityGroupIds: *groups
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, VolumeType: gp3}}]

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

setup_commands:
  - sudo apt-get -o DPkg::Lock::Timeout=300 update -q && sudo apt-get -o DPkg::Lock::Timeout=300 install -qy python3-venv
# The head's Python, which must be 3.11 or later, decides: each worker installs with the same minor version.
# To choose another, replace python3 below. What a plug-in needs goes at the end of both lines.
head_setup_commands:
  - bash ~/orch/setup/install.sh python3 ~/orch/src boto3
worker_setup_commands:
  - bash ~/orch/setup/install.sh same-as-head ~/orch/src boto3
# ORCH_DATA is the folder of the datasets, which only the head needs. Jobs and workers inherit what is set here.
head_start_ray_commands:
  - ~/orch/venv/bin/ray stop
  - >-
    . ~/orch/setup/environment.sh;
    export ORCH_DATA=~/orch/data RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/;
    ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ~/orch/venv/bin/ray stop
  - >-
    . ~/orch/setup/environment.sh;
    ray start --address=$RAY_HEAD_IP:6379
