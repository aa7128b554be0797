# An autoscaling cluster on AWS. From this directory, with .venv active:
#   ray up cluster.yaml;  python sweeps/full_paper.py;  ray down cluster.yaml
# docs/cluster.md explains each step.
cluster_name: rayprh

provider:
  # ---- Fill in these two. `ray up` checks them before it creates anything.
  bucket: FILL-IN  # S3 bucket for all results, such as alice-world-models; created if it is missing
  ssh_from: FILL-IN  # the addresses you work from, such as 203.0.113.7/32
  # ----
  region: us-west-2
  # Ray's AWS provider, with SSH closed to other addresses and a role that lets each node use the bucket.
  type: external
  module: rayprh.engine.cluster.aws.Provider
  cache_stopped_nodes: false  # terminate idle nodes: a stopped one still pays for its disk

auth: {ssh_user: ubuntu}
auth_mode: token

max_workers: 24
upscaling_speed: 10
idle_timeout_minutes: 2

# Each worker type declares one custom resource, which reserves it for one kind of work. The autoscaler
# launches a type of lower `priority` when the preferred one has no capacity; it compares priorities only
# between types that declare equal resources. A run uses at most as many GPUs as `gpu` can have.
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # runs the driver and the controllers of `resources.trainings` runs, but no stage
    node_config:
      <<: &every_node
        ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:  # the image, the packages, encoder weights, and the cache of a node without NVMe
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 250, VolumeType: gp3, Throughput: 500, Encrypted: true, DeleteOnTermination: true}
      InstanceType: r6i.xlarge
  gpu: &gpu
    priority: 1
    min_workers: 0
    max_workers: 16
    resources: {CPU: 8, GPU: 1, rayprh_gpu: 1}
    node_config:
      <<: &every_worker
        <<: *every_node
        InstanceMarketOptions: {MarketType: spot}
        # Only the head terminates idle workers. If it dies, each worker's raylet exits, and this watchdog
        # terminates the instance. It allows 30 minutes for setup and 2 minutes for a restart of Ray.
        InstanceInitiatedShutdownBehavior: terminate
        UserData: |
          #!/bin/sh
          systemd-run --unit=rayprh-watchdog sh -c '
            sleep 1800
            while pgrep -x raylet || { sleep 120; pgrep -x raylet; }; do sleep 60; done >/dev/null
            shutdown -h now'
      InstanceType: g6e.2xlarge  # one L40S with 48 GB
  gpu_fallback:
    <<: *gpu
    priority: 0
    node_config: {<<: *every_worker, InstanceType: g6e.4xlarge}
  ddp: &ddp  # the longest trainings, whose gradients would saturate the network between nodes
    priority: 1
    min_workers: 0
    max_workers: 4
    resources: {CPU: 48, GPU: 4, rayprh_ddp: 1}
    node_config: {<<: *every_worker, InstanceType: g6e.12xlarge}  # four L40S
  ddp_fallback:
    <<: *ddp
    priority: 0
    node_config: {<<: *every_worker, InstanceType: g6e.24xlarge}
  cpu: &cpu  # simulation and statistics, which would otherwise keep GPU nodes running
    priority: 1
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16, rayprh_cpu: 16}
    node_config: {<<: *every_worker, InstanceType: m6i.4xlarge}
  cpu_fallback:
    <<: *cpu
    priority: 0
    node_config: {<<: *every_worker, InstanceType: m6a.4xlarge}

# Each run uploads its own copy of the code, so a code change needs no new `ray up`.
file_mounts:
  ~/rayprh/rayprh: rayprh
  ~/rayprh/sweeps: sweeps
  ~/rayprh/pyproject.toml: pyproject.toml
  ~/rayprh/constraints.txt: constraints.txt
  ~/rayprh/README.md: README.md
  ~/rayprh/LICENSE: LICENSE
rsync_exclude: ["**/__pycache__"]

initialization_commands: []
setup_commands:
  # Ray requires the same Python patch version on every node, so it is pinned here and not taken from the image.
  - PATH=~/.local/bin:$PATH; command -v uv || curl -LsSf https://astral.sh/uv/0.14.1/install.sh | sh
  - PATH=~/.local/bin:$PATH; test -x ~/venv/bin/python || uv venv --python 3.14.8 ~/venv
  - >-
    PATH=~/.local/bin:$PATH; cd ~/rayprh &&
    uv pip install --quiet --no-cache --python ~/venv --constraint constraints.txt --editable '.[aws]'
  - grep -qs venv/bin/activate ~/.bashrc || echo 'source ~/venv/bin/activate' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands:
  # A node with an NVIDIA device (PCI vendor 0x10de) joins only if CUDA works; otherwise Ray replaces it.
  - >-
    ! grep -qs 0x10de /sys/bus/pci/devices/*/vendor ||
    ~/venv/bin/python -c 'import torch; assert torch.ones(2, device="cuda").sum() == 2'

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_USAGE_STATS_REPORT_URL=disabled ray start --head --port=6379 --num-cpus=0
    --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  # The image mounts instance storage at /opt/dlami/nvme. Results go to the bucket, so Ray's object store is small.
  - >-
    ulimit -n 65536; test -w /opt/dlami/nvme && export RAYPRH_CACHE=/opt/dlami/nvme/rayprh;
    ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=2000000000

cluster_synced_files: []
file_mounts_sync_continuously: false
