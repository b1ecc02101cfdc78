"""How much each layer loses to quantization."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from videodit.quant.linear import GemmLinear
from videodit.quant.storage import values_of

Sums = dict[str, Tensor]
"""Error sums by `LAYER/input` and `LAYER/weight`. They add up over passes and over ranks."""


@contextmanager
def watching(model: nn.Module) -> Iterator[Sums]:
    """Collect each layer's error sums over the forward passes in the context, for `statistics`."""
    sums: Sums = {}
    with ExitStack() as stack:
        for name, layer in model.named_modules():
            if isinstance(layer, GemmLinear):
                stack.enter_context(layer.register_forward_pre_hook(partial(_add, sums, name)))
        yield sums


def statistics(sums: Sums) -> dict[str, float]:
    """Return each operand's relative `error`, and its shares `flushed` to zero and `clipped`."""
    found = {}
    rows = torch.stack(list(sums.values())).tolist() if sums else []
    for name, (error, energy, flushed, clipped, count) in zip(sums, rows, strict=True):
        found[f"{name}_error"] = (error / energy) ** 0.5 if energy else 0.0
        found[f"{name}_flushed"], found[f"{name}_clipped"] = flushed / count, clipped / count
    return found


@torch.no_grad()
def _add(sums: Sums, name: str, layer: Any, arguments: tuple[Any, ...]) -> None:
    gemm = layer.gemm
    x = gemm.input_to_round(arguments[0])
    weight = gemm.weight_to_round(values_of(layer.effective_weight()))
    roundings = gemm.roundings(x, weight, layer.spread)
    for operand, (before, after, limit) in roundings.items():
        before = before.bfloat16().float()
        terms = [
            (after - before).square(),
            before.square(),
            (after == 0) & (before != 0),
            before.abs() > limit * (1 + 2**-20),  # the amax itself may be an fp32 rounding above
            torch.ones_like(before),
        ]
        own = torch.stack([term.sum(dtype=torch.float32) for term in terms])
        sums[f"{name}/{operand}"] = own + sums.get(f"{name}/{operand}", 0)
