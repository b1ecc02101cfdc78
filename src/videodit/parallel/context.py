"""Context parallelism: each rank of a group holds a stretch of a sample's tokens.

When the tokens do not divide, the first ranks take one more. So the split pads nothing: it
adds no mask, which would rule out flash attention, and no padding can reach a quantizer's amax.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.parallel.collectives import exchange
from videodit.parallel.mesh import Mesh
from videodit.parallel.ring import ring_attention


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
        local: Callable[[Tensor, Tensor, Tensor], Tensor],
        keep: Tensor | None = None,
    ) -> Tensor:
        """Return the attention of this rank's queries over the keys of all ranks.

        q, k, v and the result are [B, own and whole tokens, heads, head width]. `local` attends
        over a full sequence, and applies any mask itself. A ring never has a full sequence, and
        takes the mask from `keep`: bool [B, length], false for a key that is padding.
        """
        if not self._whole:
            return self._attend(q, k, v, local, keep)
        group = self._mesh.context
        own = self._sizes[group.rank]
        if group.rank < group.size - 1:
            out = self._attend(q[:, :own], k[:, :own], v[:, :own], local, keep)
            out = F.pad(out, (0, 0, 0, 0, 0, self._whole))
        else:
            out = self._attend(q, k, v, local, keep)
        # The others add zeros, so this broadcasts the last rank's result and sums its gradients.
        return torch.cat([out[:, :own], exchange(out[:, own:], group.sum, group.sum)], dim=1)

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        local: Callable[[Tensor, Tensor, Tensor], Tensor],
        keep: Tensor | None,
    ) -> Tensor:
        ring, ulysses = self._mesh.ring, self._mesh.ulysses
        if ulysses.size > 1:
            q, k, v = exchange(torch.cat([q, k, v]), self._to_heads, self._to_tokens).chunk(3)
        if ring.size > 1:
            own_keys = None if keep is None else keep.split(self._ring_sizes, dim=1)[ring.rank]
            out = ring_attention(q, k, v, ring, self._ring_sizes, own_keys)
        else:
            out = local(q, k, v)
        return exchange(out, self._to_tokens, self._to_heads) if ulysses.size > 1 else out

    def _to_heads(self, x: Tensor) -> Tensor:
        """Trade own tokens of all heads for the Ulysses group's tokens of own heads."""
        parts = x.chunk(self._mesh.ulysses.size, dim=2)
        shapes = [(len(x), size, *parts[0].shape[2:]) for size in self._ulysses_sizes]
        return torch.cat(self._mesh.ulysses.all_to_all(parts, shapes), dim=1)

    def _to_tokens(self, x: Tensor) -> Tensor:
        group, parts = self._mesh.ulysses, x.split(self._ulysses_sizes, dim=1)
        return torch.cat(group.all_to_all(parts, [parts[group.rank].shape] * group.size), dim=2)
