"""Measuring what torch allocates."""

from collections.abc import Callable
from itertools import accumulate

import torch

from videodit.core.imports import quiet_profiler


def peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """The most that torch has allocated at once during `run`, beyond what it had before."""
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
