"""A scheduler trained by reinforcement learning, to measure the fusion scheduler against."""
