# Cheap nodes that may be taken away, beside one that stays. Change the names to your site's.
head: {partition: normal, cpus: 2, time: 2-00:00:00}
workers:
  # Keeps the run moving, and holds copies of checkpoints, when every cheap node is gone.
  - {partition: normal, nodes: 1, time: 2-00:00:00}
  - partition: preempt
    qos: scavenger
    nodes: 16              # 16 jobs: each queues, is preempted and comes back alone
    gpus: 1
    time: 04:00:00         # short jobs fit into gaps sooner
    revocations: {every: 3h, rejoin: 20m}   # for `hpc-tune plan`, which can also learn them from runs
max_restarts: 10           # jobs in a row that may fail to join before a place is given up
head_timeout: 10m          # how long workers wait for a head that is back in the queue
# budget: 5000             # in Slurm's billing units: the run suspends before it has spent more
