"""What a run's data means for its memory."""

from dataclasses import dataclass
from itertools import product

from videodit.config.specs import Config
from videodit.core.shapes import ClipShape
from videodit.data.open import RAW_KINDS, has_kind, is_resident, open_sources
from videodit.data.source import Source


@dataclass(frozen=True)
class Workload:
    """The facts about a run's data that its memory depends on."""

    shape: ClipShape
    """The largest bucket."""
    encodes: bool
    """Whether its samples have yet to pass through the encoders."""
    kept: int
    """How many samples are encoded once and kept. With 0, each step reads its own."""

    @classmethod
    def of(cls, config: Config) -> tuple[Config, "Workload"]:
        """Return the config with the data's sound filled in, and the workload.

        Without `data.train`, the data is taken to be the demo's clips, in the largest bucket.
        """
        data, tokens = config.data, config.model.geometry().tokens
        if data.train is None and not data.synthetic:
            sizes = product(data.all_buckets.lengths, data.all_buckets.sizes)
            shapes = [ClipShape(frames, *size, data.fps) for frames, size in sizes]
            shapes += [ClipShape(data.frames, *size, data.fps) for size in data.sizes or () if size]
            return config.with_sound(True), cls(max(shapes, key=tokens), True, data.demo_clips or 1)
        sources = open_sources(config.data_settings, "train")
        return config.with_data(sources), cls.of_sources(config, sources)

    @classmethod
    def of_sources(cls, config: Config, sources: list[Source]) -> "Workload":
        data, tokens = config.data, config.model.geometry().tokens
        shape = max((shape for source in sources for shape in source.stats.counts), key=tokens)
        count = config.global_batch_size if data.repeat_batch else sum(map(len, sources))
        kept = count if is_resident(config.data_settings, sources) else 0
        return cls(shape, has_kind(sources, *RAW_KINDS), kept)

    @property
    def keeps_encoders(self) -> bool:
        return self.encodes and not self.kept
