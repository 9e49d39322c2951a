"""The training plan, the loop, the step, and their checkpoints, metrics and validation."""
