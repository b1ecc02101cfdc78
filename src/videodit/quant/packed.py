"""Linear layers that hold a packed weight, and no dense one to train."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from videodit.quant.int8 import Int8Tensor, quantize_int8
from videodit.quant.int8_qat import Int8Gemm
from videodit.quant.linear import Gemm, GemmLinear
from videodit.quant.nvfp4 import NVFP4Tensor, quantize_nvfp4
from videodit.quant.nvfp4_qat import NVFP4Gemm
from videodit.quant.storage import PackedWeight, Weight, values_of


class LazyPacked(NamedTuple):
    """A weight that is stored packed already, and is read only when it is needed."""

    name: str
    read: Callable[[], Weight]


class PackedLayer(nn.Linear):
    """A linear whose weight is a few packed tensors. They are buffers that no checkpoint holds."""

    def hold(self, parts: Iterable[Tensor | None]) -> None:
        for number, part in enumerate(parts):
            self.register_buffer(f"part_{number}", part, persistent=False)

    @property
    def parts(self) -> list[Any]:
        return list(self._buffers.values())


class PackedLinear(PackedLayer, GemmLinear):
    """A layer as it is served. Its parts are the fields of an `NVFP4Tensor` or an `Int8Tensor`."""

    def effective_weight(self) -> Any:
        return (NVFP4Tensor if isinstance(self.gemm, NVFP4Gemm) else Int8Tensor)(*self.parts)

    def product(self, input: Tensor, bias: Tensor | None, quantized: Any = None) -> Tensor:
        assert self.gemm.enabled, "a packed layer has no dense forward"
        return super().product(input, bias, quantized)


def runs_packed(gemm: Gemm) -> bool:
    """Return whether a GEMM can take its weight packed, as one in NVFP4 or rotated INT8 can."""
    return isinstance(gemm, NVFP4Gemm) or (isinstance(gemm, Int8Gemm) and gemm.rotates)


def packed_for(gemm: Gemm, weight: Weight) -> PackedWeight:
    """Return a weight in the GEMM's format. One that is in it already is not rounded again."""
    if isinstance(gemm, NVFP4Gemm):
        return weight if isinstance(weight, NVFP4Tensor) else quantize_nvfp4(values_of(weight))
    return weight if isinstance(weight, Int8Tensor) else quantize_int8(values_of(weight))


def swap_for_packed(layer: Any) -> None:
    """Make a layer on the meta device a `PackedLinear`, which runs once it holds parts."""
    layer.__class__ = PackedLinear
    del layer.weight
    layer.hold([None] * (3 if isinstance(layer.gemm, NVFP4Gemm) else 2))
