"""The one attention function of every family."""

from functools import partial

from torch import Tensor

from videodit.models.attention_backends import attend
from videodit.parallel.context import TokenSplit
from videodit.quant.attention import FP4Attention


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    split: TokenSplit | None = None,
    core: FP4Attention | None = None,
) -> Tensor:
    """q, k, v and the result: [B, tokens, heads, head width]. mask: as SDPA takes it.

    With `split`, all of them hold only this rank's stretch of the tokens. `core` is what a
    precision has left on the calling module, if anything.
    """
    if mask is not None and (split is not None or core is not None):
        raise NotImplementedError("attention takes no mask over split tokens or in FP4")
    local = partial(_local, mask=mask, core=core)
    return local(q, k, v) if split is None else split.attend(q, k, v, local)


def _local(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, core: FP4Attention | None
) -> Tensor:
    if core is None or not core.enabled:
        return attend(q, k, v, mask)
    return core(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)
