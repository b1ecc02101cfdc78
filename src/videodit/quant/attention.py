"""Attention with NVFP4 operands, for quantization-aware training.

Q and K are blocked along the head width, and V along the tokens, each under a global scale of 1:
every operand along the axis that its product sums over, as serving kernels do it. The softmax's
numerator U = exp(S - the row's maximum) is blocked along the keys, under an encode scale of 2688.

    O = fp4(U) fp4(V) / sum(U)

The gradient passes straight through every rounding. V's uses fp4(U) / sum(U), as the forward does:
quantizing the normalised probabilities instead would flush nearly all of them on a long sequence.

A key padding mask gives just what leaving those keys out would. They are removed before V and U are
blocked, so they can neither set a block's scale nor move its boundaries.
"""

import functools
from collections.abc import Iterator
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.core.errors import UserError, first_line
from videodit.quant.kernels import kernel_for
from videodit.quant.kernels.attention import TOLERANCE, TiledAttention
from videodit.quant.linear import compute_dtype
from videodit.quant.nvfp4 import BLOCK, UNIT_AMAX
from videodit.quant.products import pad_to

Operands = Literal["qkpv", "qk"]
AttentionChoice = Literal["auto", "triton", "reference"]


class FP4Attention:
    """One module's FP4 attention, which is called as SDPA is, on [B, heads, tokens, head width]."""

    def __init__(self, operands: Operands = "qkpv", kernel: AttentionChoice = "auto") -> None:
        self.operands, self.kernel, self.enabled = operands, kernel, True

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        dtype = compute_dtype(v)
        q, k, v = _rounded(q.to(dtype)), _rounded(k.to(dtype)), v.to(dtype)
        keep = None if mask is None else key_mask(mask, len(k), k.shape[2])
        if self.operands == "qk":
            return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        lengths = None
        if keep is not None:
            k, v, lengths = _padding_last(k, keep), _padding_last(v, keep), keep.sum(dim=1)
        return _forward(q, k, _rounded(v.mT).mT, lengths, self.kernel)[0]


def fp4_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    operands: Operands = "qkpv",
    kernel: AttentionChoice = "auto",
    *,
    attn_mask: Tensor | None = None,
) -> Tensor:
    """Return `F.scaled_dot_product_attention(q, k, v, attn_mask)`, computed on NVFP4 operands.

    q, k and v are [B, heads, tokens, head width]. `attn_mask` is a key padding mask: bool
    [B, 1, 1, keys], false for padding. `operands="qk"` leaves P and V unquantized.
    """
    for value, choices in [(operands, get_args(Operands)), (kernel, get_args(AttentionChoice))]:
        if value not in choices:
            raise UserError(f"there is no {value!r}: use one of {', '.join(choices)}")
    same_heads = q.ndim == k.ndim == v.ndim == 4 and q.shape[:2] == k.shape[:2]
    if not same_heads or k.shape[:3] != v.shape[:3] or q.shape[3] != k.shape[3]:
        raise UserError(
            f"q, k and v are {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}: give each as "
            "[B, heads, tokens, head width], with shared heads expanded"
        )
    return FP4Attention(operands, kernel)(q, k, v, attn_mask)


def key_mask(mask: Tensor, batch: int, keys: int) -> Tensor:
    """Return SDPA's `mask` as [B, keys]. Raise UserError if it is not a key padding mask."""
    if mask.dtype != torch.bool or mask.shape not in ((batch, 1, 1, keys), (1, 1, 1, keys)):
        raise UserError(
            f"the attention mask is {mask.dtype} {list(mask.shape)}, and FP4 attention and context "
            f"parallelism take only a key padding mask: give it as bool [{batch}, 1, 1, {keys}], "
            "or use precision=nvfp4_qat with strategy.ulysses=1 and strategy.ring=1"
        )
    return mask[:, 0, 0].expand(batch, keys)


def _padding_last(x: Tensor, keep: Tensor) -> Tensor:
    """Move each sample's kept tokens to the front, in order, and turn the others into zeros."""
    order = (~keep).to(torch.uint8).argsort(dim=1, stable=True)
    x = x.where(keep[:, None, :, None], 0)
    return x.gather(2, order[:, None, :, None].expand_as(x))


def _rounded(x: Tensor) -> Tensor:
    """Round to NVFP4 along the last axis. Adding an exact zero passes the gradient through."""
    flat = x.detach() if x.dtype in (torch.float32, torch.bfloat16) else x.detach().bfloat16()
    flat = pad_to(flat, BLOCK).contiguous()
    amax = flat.new_full([1], UNIT_AMAX, dtype=torch.float32)
    kernel = kernel_for(x.device, "emulated")
    values = kernel.operand(flat.view(1, -1, flat.shape[-1]), flat.dtype, amax).values
    return values.view(flat.shape)[..., : x.shape[-1]].to(x.dtype) + (x - x.detach())


@torch.library.custom_op("videodit::fp4_attention", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None, choice: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Run the kernel. With `lengths`, each sample attends to only that many of its first keys."""
    kernel = select_attention(q.device, choice)
    if lengths is None:
        return kernel.forward(q, k, v)
    results = _forward_zeros(q, k, v, lengths, choice)
    for sample, keys in _by_sample(lengths):
        found = kernel.forward(q[sample], k[keys], v[keys])
        for result, part in zip(results, found, strict=True):
            result[sample] = part
    return results


@_forward.register_fake
def _forward_zeros(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None, choice: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    peak, total = (q.new_zeros(q.shape[:-1], dtype=torch.float32) for _ in range(2))
    shape = (*q.shape[:-1], v.shape[-1])
    return q.new_zeros(shape), q.new_zeros(shape, dtype=torch.float32), peak, total


@torch.library.custom_op("videodit::fp4_attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    plain: Tensor,
    peak: Tensor,
    total: Tensor,
    choice: str,
) -> tuple[Tensor, Tensor, Tensor]:
    kernel = select_attention(q.device, choice)
    # The softmax's own term needs the output of the unquantized U, or training is unstable.
    delta = (grad.float() * plain).sum(dim=-1)
    if lengths is None:
        return kernel.backward(grad, q, k, v, peak, total, delta)
    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    for sample, keys in _by_sample(lengths):
        dq[sample], dk[keys], dv[keys] = kernel.backward(
            grad[sample], q[sample], k[keys], v[keys], peak[sample], total[sample], delta[sample]
        )
    return dq, dk, dv


@_backward.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _by_sample(lengths: Tensor) -> Iterator[tuple[slice, tuple[slice, ...]]]:
    """Yield the index of each sample and of its keys. One with no keys stays zero, as in SDPA."""
    for number, length in enumerate(lengths.tolist()):
        if length:
            sample = slice(number, number + 1)
            yield sample, (sample, slice(None), slice(length))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.choice = inputs[4]
    ctx.set_materialize_grads(False)


_forward.register_autograd(
    lambda ctx, grad, *_: (*_backward(grad, *ctx.saved_tensors, ctx.choice), None, None),
    setup_context=_save,
)


@functools.cache
def select_attention(device: torch.device, choice: str = "auto") -> TiledAttention:
    """Return the FP4 attention kernel for a device, having compared it with the reference."""
    tiled = TiledAttention()
    has_triton = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    if choice == "reference" or (choice == "auto" and not has_triton):
        return tiled
    try:
        if not has_triton:
            raise RuntimeError("it needs a CUDA GPU of compute capability 8.0 or more")
        from videodit.quant.kernels.triton_attention import TritonAttention

        return _checked(TritonAttention(), device)
    except Exception as error:  # compilers and drivers fail in many ways
        if choice == "triton":
            raise UserError(
                f"attention_kernel=triton cannot run on {device} ({first_line(error)}): use auto"
            ) from error
        tiled.name += f", which is slower, because the Triton one failed: {first_line(error)}"
        return tiled


def _checked(kernel: TiledAttention, device: torch.device) -> TiledAttention:
    source = torch.Generator().manual_seed(0)
    grad, q, k, v = torch.randn(4, 1, 2, 150, 128, generator=source).to(device, torch.bfloat16)
    results = []
    for each in (kernel, TiledAttention()):
        out, plain, peak, total = each.forward(q, k, v)
        results.append([out, *each.backward(grad, q, k, v, peak, total, (grad * plain).sum(-1))])
    for found, expected in zip(*results, strict=True):
        if not (found.float() - expected).norm() <= TOLERANCE * expected.float().norm():
            raise RuntimeError("its results differ from the reference's")
    return kernel
