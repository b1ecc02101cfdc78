"""FP4 attention's time and memory beside SDPA's, forward and backward."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from rich.table import Table
from torch.nn import functional as F

from videodit.bench.block import BlockSize
from videodit.bench.timing import race
from videodit.core.console import console
from videodit.core.device import Compute
from videodit.quant import fp4_attention
from videodit.quant.kernels.attention import select_attention

_CONTENDERS: dict[str, Callable[..., torch.Tensor]] = {
    "SDPA": F.scaled_dot_product_attention,
    "FP4 Q, K, P and V": fp4_attention,
    "FP4 Q and K": partial(fp4_attention, operands="qk"),
}


def bench_attention(size: BlockSize, compute: Compute, tokens: int, rounds: int) -> dict[str, Any]:
    shape = (4, 1, size.heads, tokens, size.head_dim)
    upstream, *inputs = torch.randn(shape, device=compute.device, dtype=compute.dtype)
    inputs = [x.requires_grad_() for x in inputs]

    def step(attend: Callable[..., torch.Tensor]) -> None:
        torch.autograd.grad(attend(*inputs), inputs, upstream)

    steps = {name: partial(step, attend) for name, attend in _CONTENDERS.items()}
    results = race(steps, compute, rounds)
    for name, run in steps.items():
        results[name]["bytes"] = peak_bytes(run, compute.device)
    return {
        "suite": "attention",
        "block": size.name,
        "tokens": tokens,
        "device": compute.device_name,
        "compute_dtype": compute.dtype_name,
        "kernel": select_attention(compute.device).name,
        "steps": results,
    }


def peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """The most that torch has allocated at once during `run`, beyond what it had before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        run()
    assert profile is not None and profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def print_result(result: dict[str, Any]) -> None:
    console.print(
        "The self-attention of {block}, forward and backward, {tokens} tokens, {compute_dtype}, "
        "on {device}; kernel: {kernel}".format(**result)
    )
    table = Table("attention", "ms", "over SDPA", "peak MiB", "over SDPA", box=None)
    for name, step in result["steps"].items():
        table.add_row(
            name,
            f"{1000 * step['seconds']:.1f}",
            f"{step['ratio']:.2f}x",
            f"{step['bytes'] / 2**20:.0f}",
            f"{step['bytes'] / result['steps']['SDPA']['bytes']:.2f}x",
        )
    console.print(table)
