"""Throughput benchmarks against baselines and other loaders. Run them with `python -m tools.benchmark`."""
