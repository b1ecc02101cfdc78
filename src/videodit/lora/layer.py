"""A linear layer with a low-rank update."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from videodit.quant.linear import Gemm, GemmLinear
from videodit.quant.products import as_bf16_values

DOWN, UP = ".lora.down", ".lora.up"
"""What follows a layer's name in those of its factors: A [rank, in] and B [out, rank]."""


class Factors(nn.Module):
    """A layer's A and B. They are a module so that FSDP leaves them whole and in fp32."""

    def __init__(self, like: Tensor, rank: int, scale: float) -> None:
        super().__init__()
        self.down = nn.Parameter(like.new_empty(rank, like.shape[1]))
        self.up = nn.Parameter(like.new_empty(len(like), rank))
        self.scale = scale
        self.shared: dict[str, Callable[[Tensor], Tensor]] = {}
        """Tensor parallelism splits one factor, and passes the other through its entry here."""

    def forward(self) -> list[Tensor]:
        factors = {"down": self.down, "up": self.up}.items()
        return [self.shared[name](f) if name in self.shared else f for name, f in factors]


class LoRALinear(GemmLinear):
    """A linear with a LoRA.

    When quantized it multiplies by the merged weight, since that is what is packed and served.
    """

    lora: Factors

    def effective_weight(self) -> Tensor:
        down, up = self.lora()
        return merge(self.weight, down, up, self.lora.scale, quantized=True)

    def product(self, input: Tensor, bias: Tensor | None, quantized: Any = None) -> Tensor:
        if self.gemm.enabled:
            return super().product(input, bias, quantized)
        # A separate branch needs no gradient of the weight's size, and loses no small update.
        down, up = self.lora()
        update = F.linear(F.linear(input, down), up)
        return F.linear(input, self.weight, bias).add(update, alpha=self.lora.scale)


class _NoGemm(Gemm):
    """The GEMM of a layer that has a LoRA and is not quantized. It never runs."""

    enabled = False

    def __call__(self, *arguments: Any, **options: Any) -> Tensor:
        raise NotImplementedError


@contextmanager
def at_strength(model: nn.Module, strength: float) -> Iterator[None]:
    """Multiply every LoRA update in the model by `strength`, inside the context."""
    scales = {each: each.scale for each in model.modules() if isinstance(each, Factors)}
    for factors, scale in scales.items():
        factors.scale = scale * strength
    try:
        yield
    finally:
        for factors, scale in scales.items():
            factors.scale = scale


def adapt(layer: nn.Linear, rank: int, scale: float) -> None:
    """Give a linear a LoRA, in place."""
    if not isinstance(layer, GemmLinear):
        layer.gemm = _NoGemm()  # type: ignore[assignment]
    layer.__class__ = LoRALinear
    layer.lora = Factors(layer.weight, rank, scale)


def merge(weight: Tensor, down: Tensor, up: Tensor, scale: float, *, quantized: bool) -> Tensor:
    """Return `weight + scale * up @ down`, in fp32.

    FSDP gathers weights in bf16, so a `quantized` layer starts from those values everywhere.
    """
    with torch.autocast(weight.device.type, enabled=False):
        base = as_bf16_values(weight) if quantized else weight.float()
        return torch.addmm(base, up, down, alpha=scale)
