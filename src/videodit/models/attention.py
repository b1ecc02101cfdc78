"""The one attention function of every family."""

from functools import partial

from torch import Tensor
from torch.nn import functional as F

from videodit.parallel.context import TokenSplit


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, split: TokenSplit | None = None
) -> Tensor:
    """q, k, v and the result: [B, tokens, heads, head width]. mask: as SDPA takes it.

    With `split`, all of them hold only this rank's stretch of the tokens.
    """
    if split is None:
        return _local(q, k, v, mask)
    if mask is not None:
        raise NotImplementedError("attention over split tokens takes no mask")
    return split.attend(q, k, v, partial(_local, mask=None))


def _local(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2)
