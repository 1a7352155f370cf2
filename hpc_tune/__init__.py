"""Hyperparameter tuning on Slurm clusters whose nodes differ in speed and come and go."""

from hpc_tune.core.context import context

__all__ = ["context"]
