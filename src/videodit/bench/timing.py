"""Timing contenders in turn, so that a slow moment of the machine falls on all of them."""

import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median, quantiles

from videodit.core.device import Compute

Timings = dict[str, dict[str, float]]
"""By contender: median `seconds`, the `ratio` of that to the first one's, and the `low` and `high`
quartiles of that ratio over the rounds."""

_LEAST_SECONDS = 0.1


def race(contenders: Mapping[str, Callable[[], object]], compute: Compute, rounds: int) -> Timings:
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
    """From each contender's seconds in each round."""
    baseline, results = next(iter(times.values())), {}
    for name, own in times.items():
        ratios = [mine / theirs for mine, theirs in zip(own, baseline, strict=True)]
        low, _, high = quantiles(ratios, method="inclusive") if ratios[1:] else ratios * 3
        ratio = median(own) / median(baseline)
        results[name] = {"seconds": median(own), "ratio": ratio, "low": low, "high": high}
    return results
