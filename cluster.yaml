# A cluster on AWS, for `ray up cluster.yaml` from this folder. See docs/cluster.md.
# It passes Ray's schema, and has never been launched. Fill in the three values that start with REPLACE_.
cluster_name: raypipe
max_workers: 12
idle_timeout_minutes: 10  # A node takes minutes to install, so it is not given up at once.
auth_mode: token  # `ray up` copies ~/.ray/auth_token to every node, and makes it if it is missing.

provider:
  type: aws
  region: us-east-1
  # One zone, since weights would be charged for crossing. It must offer the five instance types below.
  availability_zone: REPLACE_ZONE
  cache_stopped_nodes: false
  security_group:
    # Make this group first, with no inbound rule, and give it to the EFS mount target.
    # Ray then opens it to its own members, and to ssh from anywhere.
    GroupName: raypipe

auth:
  ssh_user: ubuntu

# A job that finds raypipe_roles puts each generator, learner worker and retriever replica on a node that
# offers its resource, and under `tools.spread` each tool that computes. Everything else stays on the head.
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 48, raypipe_roles: 1}
    node_config:
      InstanceType: r6in.12xlarge  # 384 GiB, and a fast network to hand out weights
      # Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04), for its driver, CUDA and Docker.
      ImageId: &image REPLACE_AMI_ID
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3}
  learner:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 96, GPU: 8, raypipe_learner: 8}
    node_config:
      InstanceType: p4de.24xlarge  # 8 A100s of 80 GB
      ImageId: *image
      BlockDeviceMappings: *disk
  generator:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 48, GPU: 4, raypipe_generator: 4}
    node_config:
      # 4 L40Ss of 48 GB, and 384 GiB. Each generator may stage a copy of the weights there, 30 GB at 14B.
      InstanceType: g6e.12xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      BlockDeviceMappings: *disk
  retriever:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 48, GPU: 4, raypipe_retriever: 1}
    node_config:
      # 4 A10Gs of 24 GB and 192 GiB. The index of wiki-18 is 32 GB in fp16, and 65 GB while it loads.
      InstanceType: g5.12xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
  tool:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 32, raypipe_tool: 32}
    node_config:
      InstanceType: m7a.8xlarge  # 32 whole cores, with 4 GiB for each
      ImageId: *image
      BlockDeviceMappings: *disk

file_mounts:
  ~/checkout: .
rsync_exclude: [.git]
rsync_filter: [.gitignore]

setup_commands:
  # A new machine runs apt itself, and holds its locks for a while.
  - for _ in $(seq 60); do sudo apt-get update -qq && exit; sleep 10; done; exit 1
  - >-
    sudo DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y -qq
    g++ make nfs-common python3-dev python3-venv
  - >-
    grep -q /mnt/shared /etc/fstab ||
    echo 'REPLACE_EFS_DNS_NAME:/ /mnt/shared nfs4 nfsvers=4.1,rsize=1048576,wsize=1048576,hard,timeo=600,retrans=2,noresvport,_netdev 0 0'
    | sudo tee -a /etc/fstab
  - sudo mkdir -p /mnt/shared && { mountpoint -q /mnt/shared || sudo mount /mnt/shared; }
  # Linux reads only 128 KB ahead on NFS, which is less than one request.
  - echo 15360 | sudo tee /sys/class/bdi/$(mountpoint -d /mnt/shared)/read_ahead_kb
  - sudo chown ubuntu /mnt/shared
  # Install in a copy: the autoscaler reads every file under file_mounts, and would read .venv too.
  - rsync -a --delete --exclude /.venv ~/checkout/ ~/raypipe/
  - make -C ~/raypipe setup-gpu PYTHON=/usr/bin/python3
  # Ray reads .bashrc before each command, and jobs inherit the environment of `ray start`.
  - |
    cat > ~/.raypipe-env <<'END'
    export PATH="$HOME/raypipe/.venv/bin:$PATH"
    export RAYPIPE_HOME=/mnt/shared/raypipe
    export HF_HOME=/mnt/shared/huggingface
    export RAY_JOB_STOP_WAIT_TIME_S=600
    END
    grep -q raypipe-env ~/.bashrc || echo 'source ~/.raypipe-env' >> ~/.bashrc

head_setup_commands:
  - pip install --quiet --constraint ~/raypipe/constraints.txt boto3  # for the autoscaler
  - echo 'export MLFLOW_TRACKING_URI=http://127.0.0.1:5001' >> ~/.raypipe-env

# The servers listen on loopback: ray attach cluster.yaml -p 8265 -p 5001 -p 3000 -p 9090
head_start_ray_commands:
  - ray stop
  # The object store holds the queue and four versions of the weights, 30 GB each at 14B.
  - >-
    ulimit -n 65536;
    RAY_PROMETHEUS_HOST=http://127.0.0.1:9090
    RAY_GRAFANA_HOST=http://127.0.0.1:3000
    RAY_GRAFANA_IFRAME_HOST=http://localhost:3000
    RAY_METRICS_GRAFANA_DASHBOARD_OUTPUT_DIR=/tmp/ray/grafana-dashboards
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --dashboard-host=127.0.0.1 --object-store-memory=160000000000 --disable-usage-stats
  - bash ~/raypipe/monitoring/start-servers.sh

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
