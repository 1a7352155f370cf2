"""Time and cost prediction, and the choice of nodes. docs/planning.md describes the model."""
