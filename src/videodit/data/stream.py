"""The samples of every optimizer step, as a function of the seed and the step alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Generic, TypeVar

from videodit.core.errors import Unusable, UserError
from videodit.core.seeding import Slot, derive_seed
from videodit.data.mixing import Mixer
from videodit.data.order import ORDERS, OrderName
from videodit.data.shards.index import Skip
from videodit.data.source import SampleRef, Source
from videodit.data.views import Views
from videodit.media.frames import View

MAX_DRAWS = 50

T = TypeVar("T")


@dataclass(frozen=True)
class StepSamples(Generic[T]):
    slots: list[Slot]
    samples: list[T]
    skipped: list[tuple[int, Skip]]
    """Samples that failed to decode and were replaced, each with the number of its source."""

    def pin_memory(self) -> "StepSamples[Any]":
        """A DataLoader calls it in a thread, so that copying to the GPU need not wait."""
        samples: list[Any] = self.samples
        return replace(self, samples=[sample.pin_memory() for sample in samples])


class Stream:
    """Each step takes a bucket, and each of its slots a source and that source's next sample."""

    def __init__(
        self,
        sources: Sequence[Source],
        weights: Sequence[float] | None = None,
        *,
        seed: int,
        global_batch_size: int,
        order: OrderName = "one_pass",
        shuffle_buffer: int = 1000,
        views: Views | None = None,
        repeat_batch: bool = False,
    ) -> None:
        """Without `weights`, every sample is equally likely."""
        self.sources, self.seed, self.global_batch_size = sources, seed, global_batch_size
        self.views, self._repeat_batch = views or Views(), repeat_batch
        self._samples = sum(map(len, sources))
        exact = [Fraction(w) for w in weights or [len(source) for source in sources]]
        self.shares = [float(weight / sum(exact)) for weight in exact]
        self.buckets = sorted({bucket for source in sources for bucket in source.census.counts})

        # A source's weight is split over the buckets as its samples are, so that its share of all
        # samples is its weight whatever the buckets.
        split = [
            [
                w * sum(s.census.counts.get(bucket, [])) / len(s)
                for w, s in zip(exact, sources, strict=True)
            ]
            for bucket in self.buckets
        ]
        key = 0 if order == "unshuffled" else seed
        self._bucket_mixer = Mixer([sum(row) for row in split], derive_seed(key, "buckets"))
        self._source_mixers = [
            Mixer(row, derive_seed(key, "sources", b)) for b, row in enumerate(split)
        ]
        self._orders = {
            (b, s): ORDERS[order](counts, shuffle_buffer, derive_seed(key, "order", b, s))
            for b, bucket in enumerate(self.buckets)
            for s, source in enumerate(sources)
            if (counts := source.census.counts.get(bucket))
        }

    def read_step(
        self, step: int, indices: Sequence[int], read: Callable[[SampleRef, View], T]
    ) -> StepSamples[T]:
        """`indices` are the caller's own slots of the global batch; no other slot is read."""
        skipped: list[tuple[int, Skip]] = []
        drawn_at = 1 if self._repeat_batch else step
        samples = [self._read(Slot(self.seed, drawn_at, index), read, skipped) for index in indices]
        return StepSamples([Slot(self.seed, step, index) for index in indices], samples, skipped)

    def samples_read(self, steps: int) -> list[int]:
        """From each source, by all ranks, in the first `steps` steps."""
        steps_by_bucket = self._bucket_mixer.counts(min(steps, 1) if self._repeat_batch else steps)
        by_bucket = [
            mixer.counts(count * self.global_batch_size)
            for mixer, count in zip(self._source_mixers, steps_by_bucket, strict=True)
        ]
        return [sum(column) for column in zip(*by_bucket, strict=True)]

    def epochs(self, steps: int) -> float:
        """The samples read in the first `steps` steps, over those that all sources hold."""
        return sum(self.samples_read(steps)) / self._samples

    def _read(
        self, slot: Slot, read: Callable[[SampleRef, View], T], skipped: list[tuple[int, Skip]]
    ) -> T:
        b, earlier_steps = self._bucket_mixer.locate(slot.step - 1)
        s, position = self._source_mixers[b].locate(
            earlier_steps * self.global_batch_size + slot.index
        )
        source, bucket = self.sources[s], self.buckets[b]
        for draw in range(MAX_DRAWS):
            sample = source.sample(bucket, *self._orders[b, s].locate(position))
            try:
                return read(sample, self.views.draw(slot))
            except Unusable as reason:
                skipped.append((s, Skip(sample.name, str(reason))))
            # From the same source and bucket, to keep the mix; no other slot moves.
            position = derive_seed(slot.seed, "redraw", slot.step, slot.index, draw)
        raise UserError(
            f"{MAX_DRAWS} draws in a row of {bucket} from {source.pattern} were unusable, the last "
            f"being {skipped[-1][1]}. Repair or remove the damaged samples"
        )
