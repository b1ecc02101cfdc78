"""Ring attention: queries stay on their rank, while keys and values go round the group.

No rank ever holds more than two stretches of keys. SDPA does not return the log-sum-exp that merges
the stretches' results, so this calls the kernels behind it.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.parallel.collectives import Group

_aten = torch.ops.aten


def ring_attention(q: Tensor, k: Tensor, v: Tensor, group: Group, sizes: Sequence[int]) -> Tensor:
    """q, k, v and the result: [B, own tokens, heads, head width]. sizes: each rank's tokens."""
    return _Ring.apply(q.to(v.dtype), torch.stack([k.to(v.dtype), v]), group, sizes)


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, kv: Tensor, group: Group, sizes: Sequence[int]) -> Tensor:
        stretches = _go_round(kv, group, sizes)
        out, lse = _attend(q, next(stretches))
        out = out.float()
        for stretch in stretches:
            more, more_lse = _attend(q, stretch)
            out = out.lerp(more.float(), (more_lse - lse).sigmoid().transpose(1, 2)[..., None])
            lse = torch.logaddexp(lse, more_lse)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, kv, out, lse)
        ctx.group, ctx.sizes = group, sizes
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        """Given the merged output and log-sum-exp, each stretch's gradient is its exact share."""
        q, kv, out, lse = ctx.saved_tensors
        group, sizes, grad = ctx.group, ctx.sizes, grad.contiguous()
        q_grad, kv_grad = (torch.zeros_like(x, dtype=torch.float32) for x in (q, kv))
        # A stretch's gradient follows it round the ring, and one more pass brings it home.
        for turn, stretch in enumerate(_go_round(kv, group, sizes), start=1):
            for_q, for_kv = _attend_backward(grad, q, stretch, out, lse)
            q_grad += for_q
            kv_grad = group.pass_on(kv_grad + for_kv, _shape(kv, sizes[group.rank - turn]))()
        return q_grad.to(q.dtype), kv_grad.to(kv.dtype), None, None


def _go_round(kv: Tensor, group: Group, sizes: Sequence[int]) -> Iterator[Tensor]:
    """Each rank's keys and values in turn. The next are on their way while these are used."""
    for turn in range(1, group.size):
        arrival = group.pass_on(kv, _shape(kv, sizes[group.rank - turn]))
        yield kv
        kv = arrival()
    yield kv


def _shape(kv: Tensor, tokens: int) -> tuple[int, ...]:
    return (*kv.shape[:2], tokens, *kv.shape[3:])


def _attend(q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
    """The output, shaped as q, and the fp32 log-sum-exp [B, heads, tokens]."""
    operands = [x.transpose(1, 2) for x in (q, *kv)]
    if not q.is_cuda:
        out, lse = _aten._scaled_dot_product_flash_attention_for_cpu(*operands)
    elif q.dtype == torch.float32:
        out, lse, *_ = _aten._scaled_dot_product_efficient_attention(*operands, None, True)
    else:
        out, lse, *_ = _aten._scaled_dot_product_flash_attention(*operands)
    return out.transpose(1, 2), lse[..., : q.shape[1]]


def _attend_backward(
    grad: Tensor, q: Tensor, kv: Tensor, out: Tensor, lse: Tensor
) -> tuple[Tensor, Tensor]:
    *operands, out = (x.transpose(1, 2) for x in (grad, q, *kv, out))
    seed = torch.zeros((), dtype=torch.int64)  # of dropout, which is off
    if not q.is_cuda:
        grads = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *operands, out, lse, 0.0, False
        )
    elif q.dtype == torch.float32:
        padded = F.pad(lse, (0, -lse.shape[-1] % 32))  # as its forward returns it
        grads = _aten._scaled_dot_product_efficient_attention_backward(
            *operands, None, out, padded, seed, seed, 0.0, [True, True, True, False]
        )
    else:
        lengths = (q.shape[1], kv.shape[2])
        grads = _aten._scaled_dot_product_flash_attention_backward(
            *operands, out, lse.contiguous(), None, None, *lengths, 0.0, False, seed, seed
        )
    for_q, for_k, for_v = (x.transpose(1, 2) for x in grads[:3])
    return for_q, torch.stack([for_k, for_v])
