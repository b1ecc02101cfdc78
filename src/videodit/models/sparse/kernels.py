"""Attention of each tile over those that it has chosen, by three kernels.

Each takes q, k and v [B, tokens, heads, width], and `chosen` [B, heads, tiles, kept].
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.models.sparse.tiles import TILE, Tiling, tiled, untiled

_GATHERED_BYTES = {"cpu": 2**21, "cuda": 2**28}
"""How many bytes of keys are gathered at a time. On a CPU they should stay in its cache."""
FLEX_OPTIONS = {"max_autotune": True, "max_autotune_gemm_backends": "ATEN"}
"""On Hopper and Blackwell, the compiler has a backward pass for tiles of 64 only if it tunes."""


def gathered(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, tiling: Tiling) -> Tensor:
    """Gather each tile's keys and values, and multiply. The backward pass gathers them again."""
    return _forward(q, k, v, chosen, tiling.slots, tiling.sources)


def flex(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, tiling: Tiling) -> Tensor:
    """Run torch's FlexAttention, which is always compiled."""
    run = uncompiled_flex if torch.compiler.is_compiling() else _compiled_flex()
    return run(q, k, v, chosen, tiling)


def fastvideo(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, tiling: Tiling) -> Tensor:
    """Run the kernel of the `fastvideo-kernel` package."""
    from fastvideo_kernel import block_sparse_attn_from_indices

    operands = (tiled(x, tiling.sources) for x in (q, k, v))
    out, _ = block_sparse_attn_from_indices(*operands, *_lists(chosen), tiling.sizes)
    return untiled(out, tiling.slots)


KERNELS = {"fastvideo": fastvideo, "flex": flex, "gathered": gathered}
"""The fastest on a GPU come first."""


def _lists(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Return the choices in rows as wide as the number of tiles, and how many of each count."""
    tiles, kept = chosen.shape[2:]
    counts = chosen.new_full(chosen.shape[:3], kept, dtype=torch.int32)
    return F.pad(chosen, (0, tiles - kept)).int(), counts


def uncompiled_flex(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, tiling: Tiling) -> Tensor:
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    (indices, counts), is_real = _lists(chosen), tiling.sources < q.shape[1]
    is_chosen = torch.zeros_like(indices, dtype=torch.bool).scatter(3, chosen, True)

    # The choice is in here too, since FlexAttention ignores its lists whenever it is not compiled.
    def allows(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return is_real[key] & is_chosen[sample, head, query // TILE, key // TILE]

    mask = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=TILE, mask_mod=allows)
    q, k, v = (tiled(x, tiling.sources) for x in (q, k, v))
    options: Any = {"fwd_BLOCK_M": TILE, "fwd_BLOCK_N": TILE}
    out: Any = flex_attention(q, k, v, block_mask=mask, kernel_options=options)
    return untiled(out, tiling.slots)


@cache
def _compiled_flex() -> Callable[..., Tensor]:
    from videodit.models.blocks.wrap import compiled

    return compiled(uncompiled_flex, FLEX_OPTIONS)


class _Heads:
    """Some heads of one sample, as one list of tiles [tiles of all of them, 64, width]."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, sources: Tensor) -> None:
        (_, tokens, heads, width), tiles = q.shape, chosen.shape[2]
        self.q, self.k, self.v = (tiled(x, sources).view(-1, TILE, width) for x in (q, k, v))
        self.scale = width**-0.5
        first = tiles * torch.arange(heads, device=q.device)
        self._chosen = (chosen + first[:, None, None]).flatten(0, 2)
        padding = torch.where(sources < tokens, 0.0, -torch.inf).to(q.dtype)
        self._padding = padding.view(tiles, TILE).repeat(heads, 1)
        # A product is rounded after its addend. Less the best score in the best tile, the scores
        # that matter are near zero, where bf16 is precise.
        best = torch.bmm(self.q, self.k.index_select(0, self._chosen[:, 0]).mT)
        self._peak = best.amax(dim=2, keepdim=True) * self.scale

    def __iter__(self) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor]]:
        """Yield a few tiles' rows, their choices, those keys and values, and their softmax."""
        limit = _GATHERED_BYTES.get(self.q.device.type, _GATHERED_BYTES["cpu"])
        step = max(1, limit // (self._chosen.shape[1] * self.k[0].nbytes))
        for start in range(0, len(self.q), step):
            q, picks = self.q[rows := slice(start, start + step)], self._chosen[rows].flatten()
            k, v = (x.index_select(0, picks).view(len(q), -1, q.shape[2]) for x in (self.k, self.v))
            scores = self._padding.index_select(0, picks).view(len(q), 1, -1) - self._peak[rows]
            yield rows, picks, k, v, scores.baddbmm_(q, k.mT, alpha=self.scale).softmax(dim=2)


def _groups(q: Tensor) -> Iterator[tuple[slice, slice, slice]]:
    """Yield the index of each group of heads that is tiled at once."""
    limit = _GATHERED_BYTES.get(q.device.type, _GATHERED_BYTES["cpu"])
    together = max(1, limit // q[0, :, 0].nbytes)
    for sample in range(len(q)):
        for head in range(0, q.shape[2], together):
            yield slice(sample, sample + 1), slice(None), slice(head, head + together)


def _untiled(x: Tensor, slots: Tensor, sources: Tensor) -> Tensor:
    return untiled(x.view(1, -1, len(sources), x.shape[2]), slots)


# One operator, so that the compiler and activation checkpointing each see a single call.
@torch.library.custom_op("videodit::gathered_attention", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, slots: Tensor, sources: Tensor
) -> Tensor:
    out = q.new_empty(q.shape)
    with torch.autocast(q.device.type, enabled=False):
        for own in _groups(q):
            heads = _Heads(q[own], k[own], v[own], chosen[own[::2]], sources)
            found = torch.empty_like(heads.q)
            for rows, _, _, values, weights in heads:
                torch.bmm(weights, values, out=found[rows])
            out[own] = _untiled(found, slots, sources)
    return out


@torch.library.custom_op("videodit::gathered_attention_backward", mutates_args=())
def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, slots: Tensor, sources: Tensor
) -> Tensor:
    """Return the gradients of q, k and v, stacked."""
    grads, wide = q.new_empty(3, *q.shape), torch.promote_types(q.dtype, torch.float32)
    with torch.autocast(q.device.type, enabled=False):
        for own in _groups(q):
            heads = _Heads(q[own], k[own], v[own], chosen[own[::2]], sources)
            upstream = tiled(grad[own], sources).view_as(heads.q)
            dq, dk, dv = found = q.new_zeros(3, *heads.q.shape, dtype=wide)
            for rows, picks, keys, values, weights in heads:
                dp = torch.bmm(upstream[rows], values.mT)
                ds = torch.ops.aten._softmax_backward_data(dp, weights, 2, weights.dtype)
                dq[rows] = torch.bmm(ds, keys)
                for total, a, b in [(dk, ds, heads.q), (dv, weights, upstream)]:
                    part = torch.bmm(a.mT, b[rows]).view(len(picks), TILE, -1)
                    total.index_add_(0, picks, part.to(wide))
            found[:2] *= heads.scale
            for whole, part in zip(grads, found, strict=True):
                whole[own] = _untiled(part, slots, sources)
    return grads


_forward.register_fake(lambda q, *_: q.new_empty(q.shape))
_backward.register_fake(lambda grad, *_: grad.new_empty(3, *grad.shape))
_forward.register_autograd(
    lambda ctx, grad: (*_backward(grad, *ctx.saved_tensors), None, None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
