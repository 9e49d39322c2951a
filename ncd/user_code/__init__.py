"""User-defined networks and recipes: finding their source files, and importing them or a run's snapshot."""
