"""The samples of every optimizer step, as a function of the seed and the step alone.

The DataLoader of `training/datamodule.py` calls `Stream.read_step`. For each slot, a `Mixer`
picks the bucket and the source, and `order.py` the shard and the sample in it. `source.py` returns
that sample's `SampleRef`, which reads it. The `StepSamples` go back to the datamodule, which
encodes them and collates `Batch`es.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Generic, TypeVar

from videodit.core.errors import Unusable, UserError
from videodit.core.seeding import Slot, derive_seed, uniform
from videodit.core.shapes import ClipShape
from videodit.data.order import ORDERS, OrderName, Views
from videodit.data.source import Failure, SampleRef, Source
from videodit.media.frames import View

_MAX_DRAWS = 50

T = TypeVar("T")


@dataclass(frozen=True)
class StepSamples(Generic[T]):
    """This rank's samples for one optimizer step, each with its slot. It is a DataLoader's item."""

    slots: list[Slot]
    samples: list[T]
    sources: list[int]
    """The number of each sample's source."""
    skipped: list[tuple[int, Failure]]
    """Samples that failed to decode and were replaced, each with the number of its source."""

    def pin_memory(self) -> "StepSamples[Any]":
        """Pin the samples. A DataLoader calls it in a thread, so copies to a GPU need not wait."""
        samples: list[Any] = self.samples
        return replace(self, samples=[sample.pin_memory() for sample in samples])


class Stream:
    """The sources mixed into one endless sequence of steps, any of which can be read directly.

    Each step takes a bucket, and each of its slots a source and that source's next sample.
    """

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
        multiples: Mapping[ClipShape, int] = {},
    ) -> None:
        """`weights` are the sources' shares. Without them, every sample is equally likely.

        A bucket in `multiples` has that many times the batch, and so fewer of the steps.
        """
        self.sources, self.seed, self.global_batch_size = sources, seed, global_batch_size
        self.views, self._repeat_batch = views or Views(), repeat_batch
        self._samples = sum(map(len, sources))
        exact = [Fraction(w) for w in weights or [len(source) for source in sources]]
        self.shares = [float(weight / sum(exact)) for weight in exact]
        self.buckets = sorted({bucket for source in sources for bucket in source.stats.counts})

        # A source's weight is split over the buckets as its samples are, so that its share of all
        # samples is its weight whatever the buckets.
        split = [
            [
                weight * sum(source.stats.counts.get(bucket, [])) / len(source)
                for weight, source in zip(exact, sources, strict=True)
            ]
            for bucket in self.buckets
        ]
        key = 0 if order == "unshuffled" else seed
        self._multiples = [multiples.get(bucket, 1) for bucket in self.buckets]
        steps = [Fraction(sum(row), n) for row, n in zip(split, self._multiples, strict=True)]
        self._bucket_mixer = Mixer(steps, derive_seed(key, "buckets"))
        self._source_mixers = [
            Mixer(row, derive_seed(key, "sources", b)) for b, row in enumerate(split)
        ]
        self._orders = {
            (b, s): ORDERS[order](counts, shuffle_buffer, derive_seed(key, "order", b, s))
            for b, bucket in enumerate(self.buckets)
            for s, source in enumerate(sources)
            if (counts := source.stats.counts.get(bucket))
        }

    def read_step(
        self, step: int, indices: Sequence[int], read: Callable[[SampleRef, View], T]
    ) -> StepSamples[T]:
        """Call `read` on the samples at `indices` of a step's global batch, and on no others.

        A sample for which it raises `Unusable` is replaced by a seeded draw, and reported.
        """
        skipped: list[tuple[int, Failure]] = []
        drawn_at = 1 if self._repeat_batch else step
        multiple = self._multiples[self._bucket_mixer.locate(drawn_at - 1)[0]]
        indices = [multiple * index + n for index in indices for n in range(multiple)]
        found = [self._read(Slot(self.seed, drawn_at, index), read, skipped) for index in indices]
        slots = [Slot(self.seed, step, index) for index in indices]
        return StepSamples(slots, [each for each, _ in found], [s for _, s in found], skipped)

    def samples_read(self, steps: int) -> list[int]:
        """Return how many samples all ranks read from each source in the first `steps` steps."""
        steps_by_bucket = self._bucket_mixer.counts(min(steps, 1) if self._repeat_batch else steps)
        by_bucket = [
            mixer.counts(steps_by_bucket[b] * self.global_batch_size * self._multiples[b])
            for b, mixer in enumerate(self._source_mixers)
        ]
        return [sum(column) for column in zip(*by_bucket, strict=True)]

    def epochs(self, steps: int) -> float:
        """Return the samples read in the first `steps` steps, over those that the sources hold."""
        return sum(self.samples_read(steps)) / self._samples

    def _read(
        self, slot: Slot, read: Callable[[SampleRef, View], T], skipped: list[tuple[int, Failure]]
    ) -> tuple[T, int]:
        """Return a slot's sample, and the number of its source."""
        b, earlier_steps = self._bucket_mixer.locate(slot.step - 1)
        s, position = self._source_mixers[b].locate(
            earlier_steps * self.global_batch_size * self._multiples[b] + slot.index
        )
        source, bucket = self.sources[s], self.buckets[b]
        for draw in range(_MAX_DRAWS):
            sample = source.sample(bucket, *self._orders[b, s].locate(position))
            try:
                return read(sample, self.views.draw(slot)), s
            except Unusable as reason:
                skipped.append((s, Failure.of(sample, reason)))
            # Draw again from the same source and bucket, to keep the mix. No other slot moves.
            position = derive_seed(slot.seed, "redraw", slot.step, slot.index, draw)
        raise UserError(
            f"{_MAX_DRAWS} draws in a row of {bucket} from {source.pattern} were unusable, the "
            f"last being {skipped[-1][1]}. Repair or remove the damaged samples"
        )


class Mixer:
    """A sequence that deals positions to choices in proportion to their weights, evenly spread.

    The first choice takes every position at which its running share passes a whole number, the
    second does the same among those left, and so on. Unlike independent draws, this tells in closed
    form how many positions each has had, so any step is found without replaying the stream.
    """

    def __init__(self, weights: Sequence[float | Fraction], seed: int) -> None:
        exact = [Fraction(weight) for weight in weights]
        self._lines = []
        for number, weight in enumerate(exact):
            share, phase = weight and weight / sum(exact[number:]), uniform(seed, "mixing", number)
            self._lines.append(
                (share.numerator, int(Fraction(phase) * share.denominator), share.denominator)
            )

    def locate(self, position: int) -> tuple[int, int]:
        """Return the choice at this position, and how many earlier positions it has had."""
        for choice, (slope, phase, scale) in enumerate(self._lines):
            taken = (position * slope + phase) // scale
            if ((position + 1) * slope + phase) // scale > taken:
                return choice, taken
            position -= taken
        raise ValueError("no weight is positive")

    def counts(self, positions: int) -> list[int]:
        """Return how many of the first `positions` each choice has had."""
        counts = []
        for slope, phase, scale in self._lines:
            counts.append((positions * slope + phase) // scale)
            positions -= counts[-1]
        return counts
