"""The run directory: its records, identity, checkpoints, results and trained solver."""
