"""Context parallelism: each rank of a group holds a stretch of a sample's tokens.

When the tokens do not divide, the first ranks take one more. So the split pads nothing: it
adds no mask, which would rule out flash attention, and no padding can reach a quantizer's amax.

In a ring, no rank ever holds more than two stretches of keys. SDPA does not return the log-sum-exp
that merges the stretches' results, so `ring_attention` calls the kernels behind it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.parallel.mesh import Group, Mesh, exchange

_aten = torch.ops.aten
_ALIGNMENT = 8  # of the head width, for the GPU kernels
_MASKED = -1e4  # in each of those extra features


class TokenSplit:
    """How a sequence of `tokens` is divided among the context ranks. Tokens are axis 1 throughout.

    In joint attention, `whole` more tokens follow them, such as the text's. Every rank holds all of
    those, after its own stretch.
    """

    def __init__(self, mesh: Mesh, tokens: int, whole: int = 0) -> None:
        self._mesh, ranks, ulysses = mesh, mesh.context.size, mesh.ulysses.size
        self._whole, self.length = whole, tokens + whole
        self._sizes = [tokens // ranks + (rank < tokens % ranks) for rank in range(ranks)]
        # In attention the last rank alone stands for the whole tokens, which keeps their order.
        attending = [*self._sizes[:-1], self._sizes[-1] + whole]
        rows = [attending[first : first + ulysses] for first in range(0, ranks, ulysses)]
        self._ulysses_sizes, self._ring_sizes = rows[mesh.ring.rank], [sum(row) for row in rows]

    def own(self, x: Tensor) -> Tensor:
        """Return this rank's stretch of a tensor that has all the split tokens."""
        rank = self._mesh.context.rank
        return x.narrow(1, sum(self._sizes[:rank]), self._sizes[rank])

    def join(self, x: Tensor) -> Tensor:
        """All-gather the ranks' stretches, so that every rank has all the split tokens."""
        group = self._mesh.context

        def gather(own: Tensor) -> Tensor:
            shapes = [(len(own), size, *own.shape[2:]) for size in self._sizes]
            return torch.cat(group.all_to_all([own] * group.size, shapes), dim=1)

        # Every rank goes on to the same loss, and their weight gradients are then averaged, where
        # those of the stretches must add up.
        return exchange(x, gather, lambda grad: self.own(grad) * group.size)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        local: Callable[..., Tensor],
        keep: Tensor | None = None,
        *more: Tensor,
    ) -> Tensor:
        """Return the attention of this rank's queries over the keys of all ranks.

        q, k, v and the result are [B, own and whole tokens, heads, head width]. `local` attends
        over a full sequence, and applies any mask itself. A ring never has a full sequence, and
        takes the mask from `keep`: bool [B, length], false for a key that is padding. `more` are
        further arguments of `local`, shaped as q.
        """
        operands = [q, k, v, *more]
        if not self._whole:
            return self._attend(operands, local, keep)
        group = self._mesh.context
        own = self._sizes[group.rank]
        if group.rank < group.size - 1:
            out = self._attend([x[:, :own] for x in operands], local, keep)
            out = F.pad(out, (0, 0, 0, 0, 0, self._whole))
        else:
            out = self._attend(operands, local, keep)
        # The others add zeros, so this broadcasts the last rank's result and sums its gradients.
        return torch.cat([out[:, :own], exchange(out[:, own:], group.sum, group.sum)], dim=1)

    def _attend(
        self, operands: Sequence[Tensor], local: Callable[..., Tensor], keep: Tensor | None
    ) -> Tensor:
        ring, ulysses = self._mesh.ring, self._mesh.ulysses
        if ulysses.size > 1:
            joined = exchange(torch.cat(list(operands)), self._to_heads, self._to_tokens)
            operands = joined.chunk(len(operands))
        if ring.size > 1:
            q, k, v = operands
            own_keys = None if keep is None else keep.split(self._ring_sizes, dim=1)[ring.rank]
            out = ring_attention(q, k, v, ring, self._ring_sizes, own_keys)
        else:
            out = local(*operands)
        return exchange(out, self._to_tokens, self._to_heads) if ulysses.size > 1 else out

    def _to_heads(self, x: Tensor) -> Tensor:
        """Trade own tokens of all heads for the Ulysses group's tokens of own heads."""
        parts = x.chunk(self._mesh.ulysses.size, dim=2)
        shapes = [(len(x), size, *parts[0].shape[2:]) for size in self._ulysses_sizes]
        return torch.cat(self._mesh.ulysses.all_to_all(parts, shapes), dim=1)

    def _to_tokens(self, x: Tensor) -> Tensor:
        group, parts = self._mesh.ulysses, x.split(self._ulysses_sizes, dim=1)
        return torch.cat(group.all_to_all(parts, [parts[group.rank].shape] * group.size), dim=2)


def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, group: Group, sizes: Sequence[int], keep: Tensor | None = None
) -> Tensor:
    """Return the attention of this rank's queries over the keys of the whole group.

    q, k, v and the result are [B, own tokens, heads, head width], and `sizes` has each rank's
    number of tokens. `keep` is bool [B, own tokens], and false for a key that is padding.
    """
    q, k, width = q.to(v.dtype), k.to(v.dtype), v.shape[-1]
    if keep is None:
        return _Ring.apply(q, torch.stack([k, v]), group, sizes, None)
    # Flash attention takes no mask, so the mask travels in extra features: 1 in each query, and in
    # each key 0 or a score so low that its weight is exactly zero.
    keep, extra = keep[:, :, None, None], (0, _ALIGNMENT)
    bias = torch.where(keep, 0.0, _MASKED).to(k.dtype).expand(*k.shape[:-1], _ALIGNMENT)
    q, k = F.pad(q, extra, value=1.0), torch.cat([k.where(keep, 0), bias], dim=-1)
    kv = torch.stack([k, F.pad(v.where(keep, 0), extra)])
    return _Ring.apply(q, kv, group, sizes, width**-0.5)[..., :width]


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, kv: Tensor, group: Group, sizes: Sequence[int], scale: float | None
    ) -> Tensor:
        stretches = _go_round(kv, group, sizes)
        out, lse = _attend(q, next(stretches), scale)
        out = out.float()
        for stretch in stretches:
            more, more_lse = _attend(q, stretch, scale)
            out = out.lerp(more.float(), (more_lse - lse).sigmoid().transpose(1, 2)[..., None])
            lse = torch.logaddexp(lse, more_lse)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, kv, out, lse)
        ctx.group, ctx.sizes, ctx.scale = group, sizes, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        """Sum the stretches' gradients, which are exact given the merged output and log-sum-exp."""
        q, kv, out, lse = ctx.saved_tensors
        group, sizes, grad = ctx.group, ctx.sizes, grad.contiguous()
        q_grad, kv_grad = (torch.zeros_like(x, dtype=torch.float32) for x in (q, kv))
        # A stretch's gradient follows it round the ring, and one more pass brings it home.
        for turn, stretch in enumerate(_go_round(kv, group, sizes), start=1):
            for_q, for_kv = _attend_backward(grad, q, stretch, out, lse, ctx.scale)
            q_grad += for_q
            kv_grad = group.pass_on(kv_grad + for_kv, _shape(kv, sizes[group.rank - turn]))()
        return q_grad.to(q.dtype), kv_grad.to(kv.dtype), None, None, None


def _go_round(kv: Tensor, group: Group, sizes: Sequence[int]) -> Iterator[Tensor]:
    """Yield each rank's keys and values in turn. The next are on their way while these are used."""
    for turn in range(1, group.size):
        arrival = group.pass_on(kv, _shape(kv, sizes[group.rank - turn]))
        yield kv
        kv = arrival()
    yield kv


def _shape(kv: Tensor, tokens: int) -> tuple[int, ...]:
    return (*kv.shape[:2], tokens, *kv.shape[3:])


def _attend(q: Tensor, kv: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    """Return the output, shaped as q, and the fp32 log-sum-exp [B, heads, tokens]."""
    operands = [x.transpose(1, 2) for x in (q, *kv)]
    if not q.is_cuda:
        out, lse = _aten._scaled_dot_product_flash_attention_for_cpu(*operands, scale=scale)
    elif q.dtype == torch.float32:
        out, lse, *_ = _aten._scaled_dot_product_efficient_attention(
            *operands, None, True, scale=scale
        )
    else:
        out, lse, *_ = _aten._scaled_dot_product_flash_attention(*operands, scale=scale)
    return out.transpose(1, 2), lse[..., : q.shape[1]]


def _attend_backward(
    grad: Tensor, q: Tensor, kv: Tensor, out: Tensor, lse: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    *operands, out = (x.transpose(1, 2) for x in (grad, q, *kv, out))
    seed = torch.zeros((), dtype=torch.int64)  # of dropout, which is off
    if not q.is_cuda:
        grads = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *operands, out, lse, 0.0, False, scale=scale
        )
    elif q.dtype == torch.float32:
        padded = F.pad(lse, (0, -lse.shape[-1] % 32))  # as its forward returns it
        grads = _aten._scaled_dot_product_efficient_attention_backward(
            *operands, None, out, padded, seed, seed, 0.0, [True, True, True, False], scale=scale
        )
    else:
        lengths = (q.shape[1], kv.shape[2])
        grads = _aten._scaled_dot_product_flash_attention_backward(
            *operands,
            out,
            lse.contiguous(),
            None,
            None,
            *lengths,
            0.0,
            False,
            seed,
            seed,
            scale=scale,
        )
    for_q, for_k, for_v = (x.transpose(1, 2) for x in grads[:3])
    return for_q, torch.stack([for_k, for_v])
