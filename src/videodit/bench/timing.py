"""Timing contenders in turn, so that a slow moment of the machine falls on all of them."""

import time
from collections.abc import Callable, Mapping
from statistics import median, quantiles

from videodit.core.device import Compute

_LEAST_SECONDS = 0.1


def race(
    contenders: Mapping[str, Callable[[], object]], compute: Compute, rounds: int
) -> dict[str, dict[str, float]]:
    """For each: median seconds, and the median and quartiles of its ratio to the first."""

    def seconds(run: Callable[[], object], calls: int) -> float:
        compute.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        compute.synchronize()
        return (time.perf_counter() - start) / calls

    calls = {}
    for name, run in contenders.items():
        run()  # compiles kernels and fills the allocator
        calls[name] = max(1, round(_LEAST_SECONDS / seconds(run, 1)))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in reversed(list(contenders)) if number % 2 else contenders:
            times[name].append(seconds(contenders[name], calls[name]))

    baseline, results = next(iter(times.values())), {}
    for name, own in times.items():
        ratios = [mine / theirs for mine, theirs in zip(own, baseline, strict=True)]
        low, ratio, high = quantiles(ratios, method="inclusive") if rounds > 1 else ratios * 3
        results[name] = {"seconds": median(own), "ratio": ratio, "low": low, "high": high}
    return results
