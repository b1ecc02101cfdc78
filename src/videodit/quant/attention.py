"""Attention with NVFP4 operands, for quantization-aware training.

Q and K are blocked along the head width, and V along the tokens, each under a global scale of 1:
every operand along the axis that its product sums over, as serving kernels do it. The softmax's
numerator U = exp(S - the row's maximum) is blocked along the keys, under an encode scale of 2688.

    O = fp4(U) fp4(V) / sum(U)

The gradient passes straight through every rounding. V's uses fp4(U) / sum(U), as the forward does:
quantizing the normalised probabilities instead would flush nearly all of them on a long sequence.
"""

from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.core.errors import UserError
from videodit.quant.kernels import kernel_for
from videodit.quant.kernels.attention import AttentionChoice, select_attention
from videodit.quant.nvfp4 import BLOCK, UNIT_AMAX
from videodit.quant.products import compute_dtype, pad_to

Operands = Literal["qkpv", "qk"]


class FP4Attention:
    """Called as SDPA is, on [B, heads, tokens, head width], with no mask."""

    def __init__(self, operands: Operands = "qkpv", kernel: AttentionChoice = "auto") -> None:
        self.operands, self.kernel, self.enabled = operands, kernel, True

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        dtype = compute_dtype(v)
        q, k, v = _rounded(q.to(dtype)), _rounded(k.to(dtype)), v.to(dtype)
        if self.operands == "qk":
            return F.scaled_dot_product_attention(q, k, v)
        return _forward(q, k, _rounded(v.mT).mT, self.kernel)[0]


def fp4_attention(
    q: Tensor, k: Tensor, v: Tensor, operands: Operands = "qkpv", kernel: AttentionChoice = "auto"
) -> Tensor:
    """In place of `F.scaled_dot_product_attention(q, k, v)`. `qk` leaves P and V unquantized."""
    for value, choices in [(operands, get_args(Operands)), (kernel, get_args(AttentionChoice))]:
        if value not in choices:
            raise UserError(f"there is no {value!r}: use one of {', '.join(choices)}")
    same_heads = q.ndim == k.ndim == v.ndim == 4 and q.shape[:2] == k.shape[:2]
    if not same_heads or k.shape[:3] != v.shape[:3] or q.shape[3] != k.shape[3]:
        raise UserError(
            f"q, k and v are {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}: give each as "
            "[B, heads, tokens, head width], with shared heads expanded"
        )
    return FP4Attention(operands, kernel)(q, k, v)


def _rounded(x: Tensor) -> Tensor:
    """Along the last axis. Adding an exact zero brings the gradient, and changes no value."""
    flat = x.detach() if x.dtype in (torch.float32, torch.bfloat16) else x.detach().bfloat16()
    flat = pad_to(flat, BLOCK).contiguous()
    amax = flat.new_full([1], UNIT_AMAX, dtype=torch.float32)
    kernel = kernel_for(x.device, "emulated")
    values = kernel.operand(flat.view(1, -1, flat.shape[-1]), flat.dtype, amax).values
    return values.view(flat.shape)[..., : x.shape[-1]].to(x.dtype) + (x - x.detach())


@torch.library.custom_op("videodit::fp4_attention", mutates_args=())
def _forward(q: Tensor, k: Tensor, v: Tensor, choice: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return select_attention(q.device, choice).forward(q, k, v)


@_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, choice: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    peak, total = (q.new_empty(q.shape[:-1], dtype=torch.float32) for _ in range(2))
    shape = (*q.shape[:-1], v.shape[-1])
    return q.new_empty(shape), q.new_empty(shape, dtype=torch.float32), peak, total


@torch.library.custom_op("videodit::fp4_attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plain: Tensor,
    peak: Tensor,
    total: Tensor,
    choice: str,
) -> tuple[Tensor, Tensor, Tensor]:
    # The softmax's own term needs the output of the unquantized U, or training is unstable.
    delta = (grad.float() * plain).sum(dim=-1)
    return select_attention(q.device, choice).backward(grad, q, k, v, peak, total, delta)


@_backward.register_fake
def _(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plain: Tensor,
    peak: Tensor,
    total: Tensor,
    choice: str,
) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:3], *output[1:])
    ctx.choice = inputs[3]
    ctx.set_materialize_grads(False)


_forward.register_autograd(
    lambda ctx, grad, *_: (*_backward(grad, *ctx.saved_tensors, ctx.choice), None),
    setup_context=_save,
)
