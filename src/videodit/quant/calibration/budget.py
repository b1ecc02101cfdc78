"""Choosing which layers stay in FP8 or dense under a size budget, from one sensitivity pass."""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from videodit.quant.calibration.formats import nearest, rounded_input
from videodit.quant.calibration.gradients import backward_passes
from videodit.quant.calibration.tuning import Example
from videodit.quant.linear import Gemm

DENSE = "dense"
Costs = Counter[tuple[str, str]]
"""The relative squared error that each layer alone adds to the output, by layer and format."""


def sensitivities(
    layers: Mapping[str, nn.Module], formats: Mapping[str, Gemm], examples: Sequence[Example]
) -> Costs:
    """Measure every layer in every format, with one backward pass of the dense model an example.

    Tokens count apart, since bias correction will remove the error that they share.
    """
    costs = Costs()

    def score(name: str, x: Tensor, weight: Tensor, gradient: Tensor) -> None:
        x, weight = x.reshape(1, -1, x.shape[-1]).float(), weight.float()
        back = gradient.reshape(x.shape[1], -1).float()
        exact = ((back @ weight) * x[0]).sum(dim=1)
        for label, gemm in formats.items():
            rounded = (back @ nearest(gemm, weight[None])[0]) * rounded_input(gemm, x)[0]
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
