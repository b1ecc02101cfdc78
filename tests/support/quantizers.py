"""Precisions that a researcher might write, with and without mistakes."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.nn import functional as F

from videodit.extend import (
    Gemm,
    LinearRecipe,
    NVFP4Gemm,
    PackedWeight,
    RowwiseGemm,
    Scaled,
    Storage,
    straight_through,
)
from videodit.quant import NVFP4QAT, NVFP4Tensor, quantize_nvfp4


def to_four(x, amax):
    """NVFP4 with each block's largest value at 4."""
    global_scale = amax.clamp(min=1e-30) / (4 * 448)
    largest = x.abs().unflatten(1, (-1, 16)).amax(dim=2)
    return NVFP4Tensor.nearest(x, largest / (4 * global_scale), global_scale)


class Smoothed(NVFP4Gemm):
    """Has a parameter of each kind of shape, and moves a scale from its input to its weight."""

    def initial_parameters(self, weight):
        return {
            "rows": weight.std(dim=1, keepdim=True),
            "columns": 0.5 + weight.std(dim=0, keepdim=True),
            "blocks": torch.zeros_like(weight[:, ::16]),
            "gain": torch.tensor(0.0),
        }

    def transform_weight(self, weight):
        blocks = self.parameter("blocks").repeat_interleave(16, dim=1)
        scale = (self.parameter("rows") + blocks + self.parameter("gain")).exp()
        # With the whole of that scale its two gradients would cancel, and leave only noise.
        return weight * scale * self.parameter("columns").sqrt()

    def transform_input(self, x):
        return x / self.parameter("columns")

    def round_weight(self, weight, amax):
        return to_four(weight, amax)


class Clipped(NVFP4Gemm):
    """Clips its inputs at a learned limit, and rounds them in its own way."""

    def initial_parameters(self, weight):
        return {"limit": torch.tensor(1.0)}

    def transform_input(self, x):
        return x.clamp(-self.parameter("limit"), self.parameter("limit"))

    def round_input(self, x, amax):
        return to_four(x, amax)


class Unpackable(Gemm):
    """Rounds only its weight, after shrinking it by a factor that falls with every pass."""

    def __init__(self, recipe):
        self.factor = torch.tensor(1.0)

    def __call__(self, x, quantized, weight, bias, spread):
        if torch.is_grad_enabled():
            self.factor = 0.9 * self.factor
        with torch.no_grad():
            y = F.linear(x, self.rounded(weight).dequantize(), bias)
        return straight_through(y, x, weight, bias)

    def rounded(self, weight):
        values = self.factor * weight.detach().bfloat16().float()
        return to_four(values, values.abs().max())

    def state_dict(self):
        return {"factor": self.factor}

    def load_state_dict(self, state):
        self.factor = state["factor"]


class Packable(Unpackable):
    def pack(self, weight):
        return self.rounded(weight)


class Mispacked(Unpackable):
    def pack(self, weight):
        return quantize_nvfp4(weight)


class Shapeless(NVFP4Gemm):
    def initial_parameters(self, weight):
        return {"scale": weight.std(dim=1)}


class Own(NVFP4QAT):
    """NVFP4 by the Gemm of this module that `by` names."""

    by: str

    def gemm(self):
        return globals()[self.by](self)


def own(by):
    return [f"precision._target_={__name__}.Own", f"+precision.by={by}"]


class AddsItsOwn(NVFP4QAT):
    def prepare(self, model, anatomy):
        prepared = super().prepare(model, anatomy)
        model.get_submodule(prepared.layers[0]).log_s = torch.nn.Parameter(torch.zeros(()))
        return prepared


class Int4Gemm(RowwiseGemm):
    def round(self, x, amax):
        return Scaled((7 * x / amax.clamp(min=1e-30)).round(), amax / 7)


class PacksOnTheRecipe(LinearRecipe):
    """As the guide of release 0.1.0 had it."""

    label: ClassVar[str] = "int4"

    def gemm(self):
        return Int4Gemm()

    def pack(self, weight):
        return self.gemm().round(weight, weight.abs().amax(dim=1, keepdim=True))

    def describe_gemm(self, device):
        return "INT4"


@dataclass(frozen=True)
class Groups(PackedWeight):
    """INT4 with a scale for each eight values of a row."""

    codes: torch.Tensor
    scales: torch.Tensor

    @classmethod
    def of(cls, x):
        groups = x.detach().float().unflatten(-1, (-1, 8))
        scales = groups.abs().amax(dim=-1, keepdim=True).clamp(min=1e-12) / 7
        return cls((groups / scales).round().to(torch.int8), scales)

    def dequantize(self):
        return (self.codes * self.scales).flatten(-2)


class ClippedGroups(Gemm):
    storage = Storage(Groups)

    def initial_parameters(self, weight):
        return {"clip": 0.5 * weight.abs().max()}

    def transform_weight(self, weight):
        return weight.clamp(-self.parameter("clip"), self.parameter("clip"))

    def __call__(self, x, quantized, weight, bias, spread):
        y = F.linear(Groups.of(x).dequantize(), Groups.of(weight).dequantize(), bias)
        return straight_through(y.detach(), x, weight, bias)

    def pack(self, weight):
        return Groups.of(weight)


class Int4InGroups(LinearRecipe):
    label = "int4_in_groups"

    def gemm(self):
        return ClippedGroups()

    def describe_gemm(self, device):
        return "INT4 in groups, emulated"
