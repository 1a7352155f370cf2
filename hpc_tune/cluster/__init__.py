"""Slurm through submitit, Ray start-up, and signals."""
