# This machine, in the foreground, on loopback only. It is what `launch` does with no profile.
machine: {}
# To use a part of it:
# machine: {cpus: 4, gpus: 1, mem: 16G, workers_per_node: 2}
