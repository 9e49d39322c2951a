"""Solvers for number sequences."""
