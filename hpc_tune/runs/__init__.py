"""A run from outside and in: launching, its head and worker jobs, its status, stopping it."""
