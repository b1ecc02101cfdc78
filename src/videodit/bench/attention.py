"""FP4 attention's time and memory beside SDPA's, forward and backward."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional as F

from videodit.bench.block import BlockSize
from videodit.bench.memory import peak_bytes
from videodit.bench.results import Result, result
from videodit.bench.timing import race
from videodit.core.device import Compute
from videodit.quant import fp4_attention
from videodit.quant.kernels.attention import select_attention

_CONTENDERS: dict[str, Callable[..., torch.Tensor]] = {
    "SDPA": F.scaled_dot_product_attention,
    "FP4 Q, K, P and V": fp4_attention,
    "FP4 Q and K": partial(fp4_attention, operands="qk"),
}


def bench_attention(size: BlockSize, compute: Compute, tokens: int, rounds: int) -> Result:
    shape = (4, 1, size.heads, tokens, size.head_dim)
    upstream, *inputs = torch.randn(shape, device=compute.device, dtype=compute.dtype)
    inputs = [x.requires_grad_() for x in inputs]

    def step(attend: Callable[..., torch.Tensor]) -> None:
        torch.autograd.grad(attend(*inputs), inputs, upstream)

    steps = {name: partial(step, attend) for name, attend in _CONTENDERS.items()}
    results = race(steps, compute, rounds)
    for name, run in steps.items():
        results[name]["bytes"] = peak_bytes(run, compute.device)
    kernel = select_attention(compute.device).name
    title = (
        f"The self-attention of {size.name}, forward and backward, {tokens:,} tokens, by {kernel}"
    )
    facts = {"block": size.name, "tokens": tokens, "kernel": kernel}
    return result("attention", title, compute, results, [], **facts)
