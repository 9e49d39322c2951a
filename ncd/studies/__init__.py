"""The demo, the experiments of the NCD paper, and the profiler."""
