"""A short tuning of the rounded model against the dense one's outputs, with its codes fixed."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from videodit.core.console import with_progress
from videodit.core.seeding import generator
from videodit.quant.calibration.blocks import Run, floats_in
from videodit.quant.calibration.effort import TUNING_ROUNDS, Effort
from videodit.quant.calibration.finished import FinishedParts
from videodit.quant.linear import Gemm, compute_dtype
from videodit.quant.low_rank import Factors
from videodit.quant.pairing import both_passes, mean_and_difference
from videodit.quant.products import straight_through
from videodit.quant.storage import PackedWeight

LR = 1e-3
"""Adam's peak rate, as a share of each parameter's root mean square."""
BRANCH_SHARE = 0.2
"""The share of that rate at which a branch's factors move. Ten times as much does harm."""


class Example(NamedTuple):
    run: Run
    target: list[Tensor]
    """The dense model's outputs."""


class RoundedLinear(nn.Linear):
    """A layer between its rounding and the end of calibration. Gradients pass straight through.

    Its codes wait in host memory, and are decoded on the device for each call unless it `keeps`
    them there.
    """

    gemm: Gemm
    packed: PackedWeight
    keeps: bool
    decoded: Tensor | None
    branch: Factors
    is_paired = False

    @classmethod
    def take_over(cls, layer: Any, gemm: Gemm, weight: PackedWeight, keeps: bool) -> None:
        """Turn a plain linear into one, in place, and drop its dense weight."""
        # Some models read `weight.dtype`, so an empty one stays.
        empty = layer.weight.new_empty(0)
        layer.__class__ = cls
        del layer.weight
        packed = weight.to("cpu")
        vars(layer).update(gemm=gemm, packed=packed, keeps=keeps, weight=empty, decoded=None)

    @staticmethod
    def give_back(layer: Any, kind: type, weight: nn.Parameter) -> None:
        """Make a layer one of `kind` with this weight, whether or not it was taken over."""
        for name in ("gemm", "packed", "keeps", "weight", "decoded"):
            vars(layer).pop(name, None)
        layer._modules.pop("branch", None)
        layer.__class__ = kind
        layer._parameters = {"weight": weight, **layer._parameters}

    @property
    def rounds_inputs(self) -> bool:
        return self.gemm.rounds_inputs

    def forward(self, input: Tensor) -> Tensor:
        weight, dtype = self._weight(input.device)[:, : self.in_features], compute_dtype(input)
        with torch.no_grad():
            samples = input.reshape(len(input) if input.ndim > 1 else 1, -1, self.in_features)
            if self.is_paired and self.rounds_inputs and input.ndim > 1 and len(samples) % 2 == 0:
                # One half at a time, since a rounded input is in fp32 and sets the peak of memory.
                halves = mean_and_difference(samples).chunk(2)
                seen = (self.gemm.rounded_input(half).to(dtype) for half in halves)
                y = both_passes(torch.cat([F.linear(half, weight) for half in seen]), self.bias)
            else:
                y = F.linear(self.gemm.rounded_input(samples).to(dtype), weight, self.bias)
        y = straight_through(y, input, weight, self.bias)
        return self.branch.added_to(y, input) if "branch" in self._modules else y

    def _weight(self, device: torch.device) -> Tensor:
        if (values := self.decoded) is None:
            values = self.packed.to(device).dequantize()
            self.decoded = values if self.keeps else None
        return values


def relative_error(example: Example) -> Tensor:
    """Return the squared error of the model's outputs, over the dense outputs' squared size."""
    outputs = floats_in(example.run())
    pairs = [(y.float(), t.to(y.device)) for y, t in zip(outputs, example.target, strict=True)]
    size = sum(float(target.square().sum()) for target in example.target)
    return torch.stack([(y - target).square().sum() for y, target in pairs]).sum() / (size or 1.0)


@torch.no_grad()
def mean_error(examples: Sequence[Example]) -> float:
    return sum(float(relative_error(example)) for example in examples) / len(examples)


def tune(
    tensors: Mapping[str, Tensor],
    examples: Sequence[Example],
    held_out: Sequence[Example],
    effort: Effort,
    finished: FinishedParts,
) -> tuple[float, float]:
    """Tune the tensors to the least held-out error, and return that error before and after."""
    saved = finished.load("tuning") or {"errors": torch.tensor([mean_error(held_out)] * 2)}
    steps = effort.steps
    rates = [
        LR * (BRANCH_SHARE if ".branch." in name else 1) * float(tensor.square().mean().sqrt())
        for name, tensor in tensors.items()
    ]
    best = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
    optimizer = torch.optim.Adam(
        [{"params": [tensor.requires_grad_()]} for tensor in tensors.values()], eps=1e-12
    )
    (first_error, best_error), taken = saved["errors"].tolist(), int(saved.get("step", 0))
    if taken:
        best = {name: saved[f"best/{name}"] for name in tensors}
        _load(optimizer, tensors, saved)

    for step in with_progress(range(taken, steps), steps - taken, "Tuning"):
        epoch, place = divmod(step, len(examples))
        order = torch.randperm(len(examples), generator=generator("tuning", epoch))
        factor = min(1, 20 * (step + 1) / steps, 2 * (1 - step / steps))
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = factor * rate
        with torch.enable_grad():
            loss = relative_error(examples[int(order[place])])
            if loss.requires_grad and loss.isfinite():
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step + 1 == steps or (step + 1) % math.ceil(steps / TUNING_ROUNDS) == 0:
            if (error := mean_error(held_out)) < best_error:
                best_error = error
                best = {name: t.detach().to("cpu", copy=True) for name, t in tensors.items()}
            state = {
                "errors": torch.tensor([first_error, best_error]),
                "step": torch.tensor(step + 1),
            }
            state |= {f"best/{name}": tensor for name, tensor in best.items()}
            finished.save("tuning", state | _state(optimizer, tensors))

    for name, tensor in tensors.items():
        tensor.requires_grad_(False).copy_(best[name])
    return first_error, best_error


def _state(optimizer: torch.optim.Adam, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        f"{key}/{name}": value.detach()
        for name, tensor in tensors.items()
        for key, value in {"now": tensor, **optimizer.state.get(tensor, {})}.items()
    }


def _load(
    optimizer: torch.optim.Adam, tensors: Mapping[str, Tensor], saved: Mapping[str, Tensor]
) -> None:
    for name, tensor in tensors.items():
        tensor.detach().copy_(saved[f"now/{name}"])
        if f"step/{name}" in saved:
            moments = {k: saved[f"{k}/{name}"].to(tensor) for k in ("exp_avg", "exp_avg_sq")}
            optimizer.state[tensor] = moments | {"step": saved[f"step/{name}"]}
