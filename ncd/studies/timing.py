"""Throughput measurement over all ranks, with warm-up and repeats."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from typing import Any

from ncd.runtime.distributed import DistributedContext

Work = Callable[[], int]  # runs one iteration, and returns the number of problems that it processed
Rate = dict[str, Any]  # the median "per_second", its "range" over the repeats, and the median "per_cpu_second"


def create_loading_work(take_batch: Callable[[], Sized], batch_count: int = 16) -> Work:
    """Return work that calls `take_batch` `batch_count` times, which must exceed the loader's prefetch depth."""
    return lambda: sum(len(take_batch()) for _ in range(batch_count))


@dataclass(frozen=True)
class Timer:
    """Measures work `repeats` times, for at least `seconds` each, on all ranks of `distributed`."""

    distributed: DistributedContext
    seconds: float = 1.0
    repeats: int = 3
    cpu_clock: Callable[[], float] = time.process_time

    def _time_calls(self, work: Work, call_count: int) -> tuple[int, float, float]:
        """Return the problem count, the wall time and the CPU time over all ranks."""
        self.distributed.synchronize_device()
        self.distributed.all_reduce_max(0)  # a barrier
        cpu_start, start = self.cpu_clock(), time.perf_counter()
        problem_count = sum(work() for _ in range(call_count))
        self.distributed.synchronize_device()
        local_sample = (problem_count, time.perf_counter() - start, self.cpu_clock() - cpu_start)
        counts, wall_times, cpu_times = zip(*self.distributed.all_gather_object(local_sample), strict=True)
        return sum(counts), max(wall_times), sum(cpu_times)

    def _calibrate_call_count(self, work: Work) -> int:
        """Warm up `work`, and return the number of calls that takes `seconds`. All ranks get the same number."""
        self._time_calls(work, 1)
        call_count = 1
        while (seconds := self._time_calls(work, call_count)[1]) < self.seconds / 4:
            call_count *= 2
        return math.ceil(call_count * self.seconds / seconds)

    def measure_rate(self, work: Work) -> Rate:
        """Measure `work` without interleaving, as a loader requires: it refills its queue while other work runs."""
        return self.measure_rates({"": work})[""]

    def measure_rates(self, workloads: Mapping[str, Work]) -> dict[str, Rate]:
        """Measure `workloads` with interleaved repeats, so that drift in the machine's speed affects all equally."""
        call_counts = {name: self._calibrate_call_count(work) for name, work in workloads.items()}
        samples = [
            {name: self._time_calls(work, call_counts[name]) for name, work in workloads.items()}
            for _ in range(self.repeats)
        ]
        return {name: _summarize_samples([sample[name] for sample in samples]) for name in workloads}


def _summarize_samples(samples: list[tuple[int, float, float]]) -> Rate:
    rates = [count / seconds for count, seconds, _ in samples]
    cpu_rate = statistics.median(count / max(cpu_seconds, 1e-9) for count, _, cpu_seconds in samples)
    return {"per_second": statistics.median(rates), "range": [min(rates), max(rates)], "per_cpu_second": cpu_rate}
