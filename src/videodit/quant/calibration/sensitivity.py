"""How much each layer's error costs, and which layers stay in FP8 or dense under a size budget.

They are the gradients of a random projection of the output, so they need no loss and no label.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from videodit.core.console import with_progress
from videodit.core.seeding import generator
from videodit.quant.calibration.blocks import floats_in
from videodit.quant.calibration.tuning import Example
from videodit.quant.linear import Gemm
from videodit.quant.products import pad_to

_MOST_ROWS, _SKETCH_BYTES = 4096, 6 * 2**30

Listener = Callable[[str, Tensor, Tensor, Tensor], None]
"""Takes a layer's name, what was kept of its input, its weight and its output's gradient."""


def backward_passes(
    layers: Mapping[str, nn.Module],
    examples: Sequence[Example],
    listener: Listener,
    doing: str,
    keep: Callable[[Tensor], Tensor] = lambda x: x,
) -> None:
    """Run a backward pass for each example, and show `listener` every call of a layer in it."""
    anchor = torch.zeros((), requires_grad=True)

    def watch(name: str, layer: Any, arguments: Any, y: Tensor) -> Tensor:
        kept = keep(arguments[0].detach())
        return _Watched.apply(y, kept, layer.weight, anchor, partial(listener, name))

    with ExitStack() as stack, torch.enable_grad():
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_hook(partial(watch, name)))
        for number, example in with_progress(enumerate(examples), len(examples), doing):
            source = generator("sensitivity", number)
            size = len(examples) * sum(float(target.square().sum()) for target in example.target)
            outputs = floats_in(example.run())
            projections = [
                (y * torch.randn(y.shape, generator=source).to(y)).sum() for y in outputs
            ]
            if (total := torch.stack(projections).sum() / (size or 1.0) ** 0.5).requires_grad:
                total.backward()


def sketch_rows(outputs: int) -> int:
    """Return the rows of each sketch, in bf16, for layers with this many outputs in all."""
    return max(1, min(_MOST_ROWS, _SKETCH_BYTES // (2 * outputs)))


def sketches(layers: Mapping[str, Any], examples: Sequence[Example]) -> dict[str, Tensor]:
    """Return a matrix S [rows, N] for each layer, on the host: an error E [N, K] costs |S E|^2.

    S^T S estimates the sum of g g^T over the tokens' gradients g, scaled by their inputs' spread.
    To keep S small, the tokens are added to random rows of it, with random signs.
    """
    found: dict[str, Tensor] = {}
    source, size = generator("sketch"), sketch_rows(sum(x.out_features for x in layers.values()))

    def spread_of(x: Tensor) -> Tensor:  # taken at once, since the model may overwrite x
        x = x.reshape(-1, x.shape[-1]).float()
        return (x - x.mean(dim=0)).norm(dim=1) + 0.1 * x.norm(dim=1)

    def add(name: str, spread: Tensor, weight: Tensor, gradient: Tensor) -> None:
        signs = 2.0 * torch.randint(2, [len(spread)], generator=source) - 1
        weighted = gradient.reshape(len(spread), -1) * (spread * signs.to(spread.device))[:, None]
        if len(weighted) > size:
            weighted = pad_to(weighted, size, -2).unflatten(0, (-1, size)).sum(dim=0)
        if name not in found:
            found[name] = torch.zeros(size, weighted.shape[1], dtype=torch.bfloat16)
        places = torch.randperm(size, generator=source)[: len(weighted)]
        found[name][places] += weighted.bfloat16().cpu()

    backward_passes(layers, examples, add, "Weighing outputs", spread_of)
    return {name: sketch for name, sketch in found.items() if sketch.isfinite().all()}


class _Watched(torch.autograd.Function):
    """Passes a layer's output through. It saves its operands as checkpointing can drop them."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, weight: Tensor, anchor: Tensor, call: Any) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.call = call
        return y.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.call(*ctx.saved_tensors, gradient)
        return gradient, None, None, None, None


DENSE = "dense"
Costs = Counter[tuple[str, str]]
"""The relative squared error that each layer alone adds to the output, by layer and format."""


def sensitivities(
    layers: Mapping[str, nn.Module],
    formats: Mapping[str, Gemm | Mapping[str, Gemm]],
    examples: Sequence[Example],
) -> Costs:
    """Measure every layer in every format, with one backward pass of the dense model an example.

    A format is one Gemm, or one for each layer. Tokens count apart, since bias correction will
    remove the error that they share.
    """
    costs = Costs()

    def score(name: str, x: Tensor, weight: Tensor, gradient: Tensor) -> None:
        x, weight = x.reshape(1, -1, x.shape[-1]).float(), weight.float()
        back = gradient.reshape(x.shape[1], -1).float()
        exact = ((back @ weight) * x[0]).sum(dim=1)
        for label, each in formats.items():
            gemm = each if isinstance(each, Gemm) else each[name]
            seen = gemm.rounded_input(gemm.input_to_round(x))[0]
            rounded = (back @ gemm.rounded_weight(gemm.weight_to_round(weight))) * seen
            costs[name, label] += float((rounded.sum(dim=1) - exact).square().sum())  # type: ignore[assignment]

    backward_passes(layers, examples, score, "Ranking layers")
    return costs


def spend(
    costs: Mapping[tuple[str, str], float],
    weights: Mapping[str, int],
    bytes_per_weight: Mapping[str, float],
    spare_bytes: float,
) -> dict[str, str]:
    """Return each layer's format, raising first those that lose the most error for each byte.

    `bytes_per_weight` lists the formats from the smallest up, and ends with `DENSE`, which costs
    nothing. All layers start in the first.
    """
    labels = list(bytes_per_weight)
    levels, offers = dict.fromkeys(weights, 0), list[tuple[float, str, float]]()

    def offer(layer: str) -> None:
        if (level := levels[layer]) + 1 < len(labels):
            now, better = labels[level : level + 2]
            price = weights[layer] * (bytes_per_weight[better] - bytes_per_weight[now])
            gain = costs.get((layer, now), 0.0) - costs.get((layer, better), 0.0)
            heapq.heappush(offers, (-gain / price, layer, price))

    for layer in weights:
        offer(layer)
    while offers:
        _, layer, price = heapq.heappop(offers)
        if price <= spare_bytes:
            spare_bytes -= price
            levels[layer] += 1
            offer(layer)
    return {layer: labels[level] for layer, level in levels.items()}
