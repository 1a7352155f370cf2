# The test cluster that slurm/minicluster starts.
head: {partition: service, time: 04:00:00}
workers:
  - {partition: fast, nodes: 1, time: 04:00:00}
  - {partition: mid, nodes: 2, time: 04:00:00}
  - {partition: spot, nodes: 2, time: 01:00:00}
