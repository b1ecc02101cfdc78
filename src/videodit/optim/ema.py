"""An exponential moving average of a model's weights, sharded as they are."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from videodit.core.chunks import Chunk
from videodit.parallel.local_shards import LocalShard, local


class EMA:
    """The exponential moving average of this rank's shards of the weights that train."""

    def __init__(self, local_shards: Mapping[str, Sequence[LocalShard]], decay: float) -> None:
        """`local_shards` holds each expert's trainable shards. The average starts equal to them."""
        self._shards, self._decay = local_shards, decay
        self._values = {
            shard: local(shard.tensor).clone() for own in local_shards.values() for shard in own
        }

    def update(self, experts: Iterable[str], step: int) -> None:
        """Move these experts' averages towards their weights after a step, counted from 1.

        The decay warms up, or a short run would export mostly its initial weights.
        """
        decay = min(self._decay, (1 + step) / (10 + step))
        for expert in experts:
            averages = [self._values[shard] for shard in self._shards[expert]]
            weights = [local(shard.tensor) for shard in self._shards[expert]]
            torch._foreach_lerp_(averages, weights, 1 - decay)

    def chunks(self, expert: str, *, only_owned: bool) -> list[Chunk]:
        """Return views of an expert's average, to save or to load into."""
        shards = [shard for shard in self._shards[expert] if shard.owned or not only_owned]
        return [chunk for shard in shards for chunk in shard.chunks(self._values[shard])]

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Put the average in the model's parameters, and restore the weights on leaving."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for shard, value in self._values.items():
            weight = local(shard.tensor)
            before = weight.clone()
            weight.copy_(value)
            value.copy_(before)
