"""Loaded by the processes that the tests start. Collecting torch's objects at exit would cost each of them 1.5 s."""

import atexit
import gc

atexit.register(gc.freeze)
