"""Tasks: how a model's output becomes a loss and metrics."""
