"""Which layers a model's output suffers most from quantizing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from videodit.core.console import with_progress
from videodit.quant import Prepared


@dataclass(frozen=True)
class Sensitivity:
    """Each figure is the relative L2 error of the output, against the dense model's."""

    layers: dict[str, float]
    """With that layer alone quantized, from the worst down."""
    everything: float
    without_worst: float
    kept: list[str]


@torch.no_grad()
def measure(prepared: Prepared, passes: Sequence[Callable[[], Tensor]], keep: int) -> Sensitivity:
    """`passes` run the model on fixed inputs."""

    def outputs(layers: Sequence[str]) -> Tensor:
        with prepared.quantizing(only=layers):
            return torch.cat([run().flatten() for run in passes])

    dense = outputs([])

    def error(layers: Sequence[str]) -> float:
        return float((outputs(layers) - dense).norm() / dense.norm().clamp(min=1e-30))

    names = with_progress(prepared.gemms, len(prepared.gemms), "Quantizing each layer in turn")
    ranked = dict(sorted(((name, error([name])) for name in names), key=lambda item: -item[1]))
    kept = list(ranked)[:keep]
    rest = [name for name in prepared if name not in kept]
    return Sensitivity(ranked, error(prepared.layers), error(rest), kept)
