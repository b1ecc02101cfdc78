"""Measuring contenders' time and memory, in turns, so that a slow moment falls on all of them."""

import time
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from statistics import median, quantiles

import torch

from videodit.core.device import Compute
from videodit.core.imports import quiet_profiler

Timings = dict[str, dict[str, float]]
"""Each contender's median `seconds`, and of its time over the first one's in the same round, the
median `ratio` and the `low` and `high` quartiles."""

_LEAST_SECONDS = 0.1


def race(contenders: Mapping[str, Callable[[], object]], compute: Compute, rounds: int) -> Timings:
    """Time the contenders in turns, after a warm-up. The first is the baseline of the ratios."""
    calls = {}
    for name, run in contenders.items():
        run()  # compiles kernels and fills the allocator
        calls[name] = max(1, round(_LEAST_SECONDS / seconds(run, compute)))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in reversed(list(contenders)) if number % 2 else contenders:
            times[name].append(seconds(contenders[name], compute, calls[name]))
    return summarise(times)


def seconds(run: Callable[[], object], compute: Compute, calls: int = 1) -> float:
    compute.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    compute.synchronize()
    return (time.perf_counter() - start) / calls


def summarise(times: Mapping[str, Sequence[float]]) -> Timings:
    """Reduce each contender's seconds in each round to its `Timings`."""
    baseline, results = next(iter(times.values())), {}
    for name, own in times.items():
        ratios = [mine / theirs for mine, theirs in zip(own, baseline, strict=True)]
        low, ratio, high = quantiles(ratios, method="inclusive") if ratios[1:] else ratios * 3
        results[name] = {"seconds": median(own), "ratio": ratio, "low": low, "high": high}
    return results


def peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """Return the most that torch allocates at once during `run`, beyond what it had before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    quiet_profiler()
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        run()
    assert profile is not None and profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
