"""Training runs: planning, the training loop, its hooks, and the run directory."""
