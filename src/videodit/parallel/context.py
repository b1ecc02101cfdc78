"""Context parallelism: each rank of a group holds a stretch of a sample's tokens.

When the tokens do not divide, the first ranks take one more. So nothing is padded: no key needs a
mask, which would rule out flash attention, and no padding can reach a quantizer's amax.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from videodit.parallel.collectives import exchange
from videodit.parallel.mesh import Mesh
from videodit.parallel.ring import ring_attention


class TokenSplit:
    """Tokens are axis 1 of every tensor here."""

    def __init__(self, mesh: Mesh, tokens: int) -> None:
        self._mesh, ranks, ulysses = mesh, mesh.context.size, mesh.ulysses.size
        self._sizes = [tokens // ranks + (rank < tokens % ranks) for rank in range(ranks)]
        rows = [self._sizes[first : first + ulysses] for first in range(0, ranks, ulysses)]
        self._ulysses_sizes, self._ring_sizes = rows[mesh.ring.rank], [sum(row) for row in rows]

    def own(self, x: Tensor) -> Tensor:
        rank = self._mesh.context.rank
        return x.narrow(1, sum(self._sizes[:rank]), self._sizes[rank])

    def join(self, x: Tensor) -> Tensor:
        """All the tokens, on every rank."""
        group = self._mesh.context

        def gather(own: Tensor) -> Tensor:
            shapes = [(len(own), size, *own.shape[2:]) for size in self._sizes]
            return torch.cat(group.all_to_all([own] * group.size, shapes), dim=1)

        # Every rank goes on to the same loss, and their weight gradients are then averaged, where
        # those of the stretches must add up.
        return exchange(x, gather, lambda grad: self.own(grad) * group.size)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, local: Callable[[Tensor, Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Own queries over all the keys. Each is [B, own tokens, heads, head width]."""
        ring, ulysses = self._mesh.ring, self._mesh.ulysses
        if ulysses.size > 1:
            q, k, v = exchange(torch.cat([q, k, v]), self._to_heads, self._to_tokens).chunk(3)
        out = ring_attention(q, k, v, ring, self._ring_sizes) if ring.size > 1 else local(q, k, v)
        return exchange(out, self._to_tokens, self._to_heads) if ulysses.size > 1 else out

    def _to_heads(self, x: Tensor) -> Tensor:
        """Ulysses: from own tokens of all heads to the group's tokens of own heads."""
        parts = x.chunk(self._mesh.ulysses.size, dim=2)
        shapes = [(len(x), size, *parts[0].shape[2:]) for size in self._ulysses_sizes]
        return torch.cat(self._mesh.ulysses.all_to_all(parts, shapes), dim=1)

    def _to_tokens(self, x: Tensor) -> Tensor:
        group, parts = self._mesh.ulysses, x.split(self._ulysses_sizes, dim=1)
        return torch.cat(group.all_to_all(parts, [parts[group.rank].shape] * group.size), dim=2)
