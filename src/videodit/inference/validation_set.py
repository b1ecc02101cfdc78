"""The clips that validation, evaluation and calibration look at."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, islice, zip_longest

from videodit.config.specs import Config
from videodit.core.batch import Clip, EncodedClip
from videodit.core.console import silenced, warn
from videodit.core.device import Compute
from videodit.core.errors import Unusable, UserError
from videodit.data.encoder import SampleEncoder
from videodit.data.hold_out import has_videos, held_out_of, hold_out
from videodit.data.open import has_kind, open_sources
from videodit.data.source import SampleRef, Source
from videodit.inference.generation import Generator
from videodit.media.frames import View

ReadAndEncoded = tuple[Clip | EncodedClip, EncodedClip]
"""A clip as it was read, and as it is encoded."""


class ValidationSet:
    """The first samples of each source in turn, read with no random crop or window."""

    def __init__(
        self,
        config: Config,
        sources: list[Source],
        encoder: SampleEncoder,
        held_out: Sequence[Source] = (),
    ) -> None:
        """Sample `sources`. The loss is that of any `held_out` sources, which never train."""
        self._config, self._sources, self.encoder = config, sources, encoder
        self._loss_sources = list(held_out) or sources
        self.loss_is_held_out = bool(held_out)
        self.kept: dict[tuple[SampleRef, View], EncodedClip] = {}

    @classmethod
    def open(cls, config: Config, compute: Compute, training: bool = False) -> "ValidationSet":
        """Open the clips of `data.val`, or else the held-out ones, or else the training clips.

        With `training`, open all of `data.train` in any case.
        """
        settings = config.data_settings
        val = [] if training else open_sources(settings, "val")
        if not (training or val or settings.has_training_data):
            raise UserError("this model has no clips of its own: add data.val=CLIPS")
        train, held = list[Source](), list[Source]()
        # A run records the number of files that it held out, so `auto` has held out none.
        has_held_out = not training and config.data.hold_out not in (0, "auto")
        if not val or (has_held_out and settings.has_training_data and not has_videos(val)):
            train = open_sources(settings, "train")
            train, held = hold_out(settings, train, val) if has_held_out else (train, [])
        held = held_out_of(settings, val, held)
        sources = val or held or train
        return cls(config, sources, SampleEncoder(settings, compute, sources + held), held)

    def __len__(self) -> int:
        return sum(map(len, self._sources))

    @cached_property
    def generator(self) -> Generator:
        config, encoder = self._config, self.encoder
        return Generator(config.validation, config.task, encoder.encoders, encoder.negative_text())

    def clips(self, count: int) -> Iterator[ReadAndEncoded]:
        """Yield the first `count` clips that can be read."""
        found = self._readable(count)
        if (first := next(found, None)) is None:
            pattern = self._sources[0].pattern
            raise UserError(f"no sample of {pattern} can be validated on: see the warnings")
        yield first
        yield from found

    def previews(self) -> Iterator[ReadAndEncoded]:
        """Yield what validation samples: its first clips, and with `every_prompt` all prompts."""
        yield from self.clips(count := self._config.validation.clips)
        yield from self._later_prompts(count)

    def encode_ahead(self, count: int) -> None:
        """Encode the first `count` readable clips and the negative prompt, for later calls.

        It is silent: those calls warn of the clips that cannot be read.
        """
        with silenced(True):
            _ = self.generator  # which encodes the negative prompt
            clips = self._config.validation.clips
            for _clip in chain(self._readable(count), self._later_prompts(clips)):
                pass
            if self._loss_sources != self._sources:
                self.with_videos(self._config.validation.loss_clips, 0, 1)

    def share(self, count: int, rank: int, ranks: int) -> Iterator[tuple[int, ReadAndEncoded]]:
        """Yield this rank's share of the first `count` clips, each with its number.

        It reads no other rank's clips, and skips those that cannot be read.
        """
        return self._share(self._sources, count, rank, ranks)

    def with_videos(self, count: int, rank: int, ranks: int) -> dict[int, EncodedClip]:
        """Return this rank's share of the clips for the loss, by number, without mere prompts."""
        return {
            number: encoded
            for number, (clip, encoded) in self._share(self._loss_sources, count, rank, ranks)
            if not (isinstance(clip, Clip) and clip.pixels is None)
        }

    def sources_of_loss(self, count: int) -> list[int]:
        """Return which source each of the loss's first clips is from, if there are several."""
        numbers = ([n] * min(count, len(source)) for n, source in enumerate(self._loss_sources))
        in_turn = [n for row in zip_longest(*numbers) for n in row if n is not None]
        return in_turn[:count] if len(self._loss_sources) > 1 else []

    def held_out(self, count: int) -> Iterator[tuple[int, ReadAndEncoded]]:
        """Yield the first `count` of the clips for the loss, by number, mere prompts too."""
        return self._share(self._loss_sources, count, 0, 1)

    def _share(
        self, sources: list[Source], count: int, rank: int, ranks: int
    ) -> Iterator[tuple[int, ReadAndEncoded]]:
        own = islice(enumerate(_in_turn(sources)), rank, count, ranks)
        return ((number, both) for number, sample in own if (both := self._read(sample)))

    def _readable(self, count: int) -> Iterator[ReadAndEncoded]:
        return islice(filter(None, map(self._read, _in_turn(self._sources))), count)

    def _later_prompts(self, count: int) -> Iterator[ReadAndEncoded]:
        """Yield the prompts of `data.val` that come after the first `count` readable samples."""
        is_wanted = self._config.validation.every_prompt and self._config.data.val
        if not (is_wanted and has_kind(self._sources, "prompt")):
            return
        samples = _in_turn(self._sources)
        with silenced(True):
            for _clip in islice(filter(None, map(self._read, samples)), count):
                pass
        yield from filter(None, (self._read(sample) for sample in samples if sample.is_prompt))

    def _read(self, sample: SampleRef) -> ReadAndEncoded | None:
        key = (sample, self._config.data.views.fixed)
        try:
            clip = sample.read(key[1], self._config.task.needs.roles)
            self.kept[key] = self.kept.get(key) or self.encoder.encode(clip)
        except Unusable as reason:
            warn(f"not validating on {sample}: {reason}")
            return None
        return clip, self.kept[key].to(self.encoder.encoders.compute.device)


def _in_turn(sources: list[Source]) -> Iterator[SampleRef]:
    rows = zip_longest(*(source.samples() for source in sources))
    return (sample for row in rows for sample in row if sample is not None)


def needs_pictures(config: Config) -> bool:
    return bool(config.task.reads.roles)


def has_clips(config: Config) -> bool:
    """Return whether a model knows any clips or prompts. An export does not know its run's."""
    return bool(config.data.val) or config.data_settings.has_training_data


def open_clips(config: Config, compute: Compute) -> ValidationSet:
    """Open the clips that a model trained on or, if it knows none, those of `data.val`."""
    check_pictures(config)
    return ValidationSet.open(config, compute, training=config.data_settings.has_training_data)


def check_pictures(config: Config) -> None:
    """Raise UserError if the task needs pictures, and there are no clips to take them from."""
    if needs_pictures(config) and not has_clips(config):
        raise UserError(
            f"task={config.task.label} needs pictures to sample from, and this model does not name "
            "any: add data.val=CLIPS"
        )
