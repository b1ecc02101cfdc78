"""The one attention function of every family, where precisions and context parallelism meet."""

from functools import partial

from torch import Tensor

from videodit.models.attention_backends import attend
from videodit.parallel.context import TokenSplit
from videodit.quant.attention import FP4Attention, key_mask


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    split: TokenSplit | None = None,
    core: FP4Attention | None = None,
) -> Tensor:
    """Return scaled dot-product attention. q, k, v and the result: [B, tokens, heads, head width].

    Args:
        mask: As SDPA takes it. With `split` or `core` it must be a key padding mask: bool
            [B, 1, 1, keys], false for padding, and over the keys of all ranks.
        split: Under context parallelism, which of the tokens q, k and v hold on this rank.
        core: The `core` attribute of the calling module, which a precision sets if it quantizes
            that module's attention.
    """
    q, k, keep = q.to(v.dtype), k.to(v.dtype), None  # under CUDA's autocast, any norm returns fp32
    if mask is not None and (split is not None or core is not None):
        # Checked even while `core` is off, so that a run does not fail only once it quantizes.
        keep = key_mask(mask, len(k), k.shape[1] if split is None else split.length)
    local = partial(_local, mask=mask, core=core)
    return local(q, k, v) if split is None else split.attend(q, k, v, local, keep)


def _local(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, core: FP4Attention | None
) -> Tensor:
    if core is None or not core.enabled:
        return attend(q, k, v, mask)
    return core(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask).transpose(1, 2)
