# A site with GPU and CPU partitions. Change the names; `hpc-tune init` lists your site's.
head:                      # small, and on a partition that is not preempted
  partition: cpu
  cpus: 2
  mem: 8G
  time: 24:00:00
  account: my-project
workers:
  - partition: gpu
    nodes: 2
    gpus: a100:4           # --gres=gpu:a100:4; one worker for each GPU
    cpus: 48               # 8 for each GPU, and the other 16 become CPU workers
    mem: 200G
    time: 12:00:00         # a job that reaches its limit is requeued
    account: my-project
    interface: ib0         # the network that all nodes share
    setup:                 # shell lines that run before Python does
      - module load cuda
    # A site that wants --gpus-per-node in place of --gres:
    # sbatch: {gpus-per-node: 4}
  - partition: cpu
    nodes: 4
    workers_per_node: 4    # cores and memory are left out, so it takes whole nodes
    time: 24:00:00
    account: my-project
    interface: ib0
