"""The trainables that hpc_tune and Ray Tune both run."""
