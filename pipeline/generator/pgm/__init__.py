"""Procedurally Generated Matrices (Barrett et al. 2018), reimplemented from the paper and the published files."""
