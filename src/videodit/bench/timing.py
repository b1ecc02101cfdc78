"""Measuring contenders' time and memory in turns, and reporting the result."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from statistics import median, quantiles
from typing import Any

import torch

from videodit.core.console import console, print_table
from videodit.core.device import Compute
from videodit.core.imports import quiet_profiler

Timings = dict[str, dict[str, float]]
"""Each contender's median `seconds`, and of its time over the first one's in the same round, the
median `ratio` and the `low` and `high` quartiles."""

Result = dict[str, Any]
"""What `--json` holds for one benchmark, or for one of its targets."""

CPU = Compute(torch.device("cpu"), torch.float32)
_LEAST_SECONDS = 0.1


def race(
    contenders: Mapping[str, Callable[[], object]],
    compute: Compute,
    rounds: int,
    held_bytes: int | None = None,
    warms_up: bool = True,
) -> Timings:
    """Time the contenders in turns, after a warm-up. The first is the baseline of the ratios.

    Given the `held_bytes` that each has before it runs, it also measures their peak `bytes`.
    Contenders that take minutes and compile nothing can do without the warm-up. Their memory is
    then measured in the first round.
    """
    calls = dict.fromkeys(contenders, 1)
    for name, run in contenders.items() if warms_up else ():
        run()  # compiles kernels and fills the allocator
        calls[name] = max(1, round(_LEAST_SECONDS / seconds(run, compute)))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    peaks = {}

    def timed(name: str) -> None:
        times[name].append(seconds(contenders[name], compute, calls[name]))

    for number in range(rounds):
        for name in reversed(list(contenders)) if number % 2 else contenders:
            if warms_up or number or held_bytes is None:
                timed(name)
            else:
                peaks[name] = peak_bytes(partial(timed, name), compute.device)
    timings = summarise(times)
    if held_bytes is not None:
        for name, run in contenders.items():
            peak = peaks[name] if name in peaks else peak_bytes(run, compute.device)
            timings[name]["bytes"] = held_bytes + peak
    return timings


def seconds(run: Callable[[], object], compute: Compute, calls: int = 1) -> float:
    """Return the mean time of a call, with the device's work finished."""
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


def result(
    suite: str, title: str, compute: Compute, steps: Timings, targets: list[Result], **more: Any
) -> Result:
    where = {"device": compute.device_name, "compute_dtype": compute.dtype_name}
    described = {"suite": suite, "title": title, **where, "torch": torch.__version__}
    return described | more | {"steps": steps, "targets": targets}


def at_most(measure: str, value: float, limit: float) -> Result:
    """Return the verdict on a measure that should not exceed `limit`."""
    return {"measure": measure, "value": value, "at_most": limit, "met": value <= limit}


def at_least(measure: str, value: float, limit: float) -> Result:
    """Return the verdict on a measure that should reach `limit`."""
    return {"measure": measure, "value": value, "at_least": limit, "met": value >= limit}


def print_result(found: Result) -> None:
    baseline, first = next(iter(found["steps"].items()))
    header = ["", "ms", f"over {baseline}", "quartiles"]
    if "bytes" in first:
        header += ["peak MiB", f"over {baseline}"]
    if "mfu" in first:
        header.append("MFU")
    rows = []
    for name, step in found["steps"].items():
        row = [name, f"{1000 * step['seconds']:,.1f}", f"{step['ratio']:.2f}x"]
        row.append(f"{step['low']:.2f} to {step['high']:.2f}")
        if "bytes" in first:
            row += [f"{step['bytes'] / 2**20:,.0f}", f"{step['bytes'] / first['bytes']:.2f}x"]
        if "mfu" in first:
            row.append(f"{step['mfu']:.1%}")
        rows.append(row)
    print_table("{title}; {compute_dtype} on {device}".format(**found), header, rows)
    for target in found["targets"]:
        bound = "at_most" if "at_most" in target else "at_least"
        wanted = f"{bound.replace('_', ' ')} {target[bound]:g}"
        verdict = "met" if target["met"] else "MISSED"
        console.print(f"  {verdict}: {target['measure']} is {target['value']:.3f}, for {wanted}")
    for note in found.get("notes", ()):
        console.print(f"  {note}")
