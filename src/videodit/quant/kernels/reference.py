"""The plain PyTorch kernel, which runs anywhere and which the fused ones refine."""

import torch
from torch import Tensor

from videodit.quant.nvfp4 import (
    NVFP4Tensor,
    Operand,
    reference_amax,
    reference_operand,
    reference_pack,
)


class Kernel:
    """Quantizes operands and multiplies them as FP4 hardware does, up to summation order."""

    is_native = False
    """Whether it runs on FP4 units. Its operands are then of a type of its own."""

    def __init__(self, name: str = "plain PyTorch") -> None:
        self.name = name

    def operand_dtype(self, compute_dtype: torch.dtype) -> torch.dtype:
        """bf16 and fp32 both hold an operand exactly, so this affects only speed."""
        return torch.float32

    def amax(self, x: Tensor) -> Tensor:
        """x: [samples, rows, K], contiguous fp32 or bf16, with K a multiple of 16."""
        return reference_amax(x)

    def operand(self, x: Tensor, dtype: torch.dtype, amax: Tensor | None = None) -> Operand:
        """x: as above. amax: fp32 [samples], in place of that of `x` itself."""
        return reference_operand(x, dtype, amax)

    def weight_operand(self, x: Tensor, dtype: torch.dtype, amax: Tensor | None = None) -> Operand:
        return self.operand(x, dtype, amax)

    def packed_operand(self, weight: NVFP4Tensor, dtype: torch.dtype) -> Operand:
        """What `weight_operand` gives for the matrix that this was packed from."""
        return Operand(weight.elements().to(dtype)[None], weight.global_scale[None])

    def pack(self, x: Tensor, amax: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """As `reference_pack`."""
        return reference_pack(x, amax)

    def dequantize(self, operand: Operand) -> Tensor:
        """fp32 [samples, rows, K], with any padding that the kernel added."""
        return operand.values * operand.global_scale.view(-1, 1, 1)

    def matmul(
        self, x: Operand, weight: Operand, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """[samples, rows, N]: accumulate in fp32, apply the global scales last, round once."""
        with torch.autocast(x.values.device.type, enabled=False):
            y = x.values.float() @ weight.values[0].float().T
        alpha = (x.global_scale * weight.global_scale).view(-1, 1, 1)
        if bias is None:
            return y.mul_(alpha).to(dtype)
        return torch.addcmul(bias.to(dtype).float(), y, alpha, out=y).to(dtype)
