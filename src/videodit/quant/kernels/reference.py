"""The plain PyTorch kernel, which runs anywhere and which the fused ones refine."""

from collections.abc import Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from videodit.quant.nvfp4 import (
    NVFP4Tensor,
    Operand,
    reference_amax,
    reference_operand,
    reference_pack,
)
from videodit.quant.pairing import both_passes, mean_and_difference

MOST_LAYERS = 3
"""The most layers that `Kernel.group` takes: q, k and v."""


class Kernel:
    """Quantizes operands and multiplies them as FP4 hardware does, up to summation order.

    With `paired`, an input stands for its `mean_and_difference`, and a product for `both_passes`.
    """

    is_native = False
    """Whether it runs on FP4 units. Its operands are then of a type of its own."""
    runs_groups = False
    """Whether `group` takes fewer launches than its parts do."""

    def __init__(self, name: str = "plain PyTorch") -> None:
        self.name = name

    def operand_dtype(self, compute_dtype: torch.dtype) -> torch.dtype:
        """Return the dtype for operands. bf16 and fp32 are both exact, so this only sets speed."""
        return torch.float32

    def amax(self, x: Tensor, paired: bool = False) -> Tensor:
        """Return each sample's amax. x: contiguous fp32 or bf16 [samples, rows, K], K % 16 == 0."""
        return reference_amax(mean_and_difference(x) if paired else x)

    def operand(
        self, x: Tensor, dtype: torch.dtype, amax: Tensor | None = None, paired: bool = False
    ) -> Operand:
        """Quantize an `x` as `amax` takes it. An fp32 `amax` [samples] replaces that of `x`."""
        return reference_operand(mean_and_difference(x) if paired else x, dtype, amax)

    def weight_operand(self, x: Tensor, dtype: torch.dtype, amax: Tensor | None = None) -> Operand:
        return self.operand(x, dtype, amax)

    def packed_operand(self, weight: NVFP4Tensor, dtype: torch.dtype) -> Operand:
        """Return what `weight_operand` gives for the matrix that `weight` was packed from."""
        return Operand(weight.elements().to(dtype)[None], weight.global_scale[None])

    def pack(
        self, x: Tensor, amax: Tensor | None, paired: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return what `reference_pack` does: the codes, the scales' bytes and the decode scales."""
        return reference_pack(mean_and_difference(x) if paired else x, amax)

    def dequantize(self, operand: Operand) -> Tensor:
        """Return an operand's values as fp32 [samples, rows, K], with any padding left in."""
        return operand.values * operand.global_scale.view(-1, 1, 1)

    def matmul(
        self,
        x: Operand,
        weight: Operand,
        bias: Tensor | None,
        dtype: torch.dtype,
        paired: bool = False,
    ) -> Tensor:
        """Return [samples, rows, N]: accumulate in fp32, scale last, and round once."""
        with torch.autocast(x.values.device.type, enabled=False):
            y = x.values.float() @ weight.values[0].float().T
        alpha = (x.global_scale * weight.global_scale).view(-1, 1, 1)
        if paired:
            return both_passes(y.mul_(alpha), None if bias is None else bias.to(dtype)).to(dtype)
        if bias is None:
            return y.mul_(alpha).to(dtype)
        return torch.addcmul(bias.to(dtype).float(), y, alpha, out=y).to(dtype)

    def both_passes(
        self, mean: Tensor, difference: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """Return the passes from another GEMM's two scaled products [pairs, rows, N]."""
        y = torch.cat([mean, difference]).float()
        return both_passes(y, None if bias is None else bias.to(dtype)).to(dtype)

    def group(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
        dtype: torch.dtype,
        paired: bool = False,
        fused: bool = False,
    ) -> Tensor:
        """Quantize and multiply for layers that share an input. Return [layers, samples, rows, N].

        The weights [N, K] are contiguous and alike in shape and dtype. All have a bias, or none.
        With `fused` they have one global scale.
        """
        exact, amax = self.operand_dtype(dtype), None
        if fused:
            amax = torch.stack([self.amax(weight[None]) for weight in weights]).amax(dim=0)
        operand, outputs = self.operand(x, exact, paired=paired), []
        for weight, bias in zip_longest(weights, biases):
            rounded = self.operand(weight[None], exact, amax)
            outputs.append(self.matmul(operand, rounded, bias, dtype, paired))
        return torch.stack(outputs)
