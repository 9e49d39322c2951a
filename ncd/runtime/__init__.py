"""Devices, precision, distributed ranks, random state and signals."""
