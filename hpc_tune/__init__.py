"""Hyperparameter tuning on Slurm clusters whose nodes differ in speed and come and go."""
