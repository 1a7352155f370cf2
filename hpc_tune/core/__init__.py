"""Trials, workers, slices and events. Standard library only."""
