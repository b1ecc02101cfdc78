"""The samples of every optimizer step, as a function of the seed and the step alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from videodit.core.errors import UserError
from videodit.core.seeding import Slot, derive_seed
from videodit.data.index import Skip
from videodit.data.mixing import Mixer
from videodit.data.order import ShuffledOrder
from videodit.data.source import SampleRef, Source
from videodit.media.read import UnusableVideo

MAX_DRAWS = 20

T = TypeVar("T")


@dataclass(frozen=True)
class StepSamples(Generic[T]):
    slots: list[Slot]
    samples: list[T]
    skipped: list[Skip]
    """Samples that failed to decode and were replaced."""


class Stream:
    def __init__(
        self,
        sources: Sequence[Source],
        weights: Sequence[float] | None,
        *,
        seed: int,
        global_batch_size: int,
        shuffle_buffer: int,
    ) -> None:
        """Without `weights`, every sample is equally likely."""
        self.sources, self.seed, self.global_batch_size = sources, seed, global_batch_size
        weights = weights or [len(source) for source in sources]
        self.shares = [weight / sum(weights) for weight in weights]
        self._mixer = Mixer(weights, seed)
        self._orders = [
            ShuffledOrder(source.counts, shuffle_buffer, derive_seed(seed, "order", number))
            for number, source in enumerate(sources)
        ]

    def read_step(
        self, step: int, indices: Sequence[int], read: Callable[[SampleRef], T]
    ) -> StepSamples[T]:
        """`indices` are the caller's own slots of the global batch; no other slot is read."""
        slots = [Slot(self.seed, step, index) for index in indices]
        skipped: list[Skip] = []
        return StepSamples(slots, [self._read(slot, read, skipped) for slot in slots], skipped)

    def _read(self, slot: Slot, read: Callable[[SampleRef], T], skipped: list[Skip]) -> T:
        number, position = self._mixer.locate((slot.step - 1) * self.global_batch_size + slot.index)
        source = self.sources[number]
        for draw in range(MAX_DRAWS):
            sample = source.sample(*self._orders[number].locate(position))
            try:
                return read(sample)
            except UnusableVideo as reason:
                skipped.append(Skip(sample.entry.name, str(reason)))
            # From the same source, to keep the mix; no other slot moves.
            position = derive_seed(slot.seed, "redraw", slot.step, slot.index, draw)
        raise UserError(
            f"{MAX_DRAWS} draws in a row from {source.pattern} were unusable, the last being "
            f"{skipped[-1]}. Repair or remove the damaged clips"
        )
