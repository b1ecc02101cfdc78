"""What a run's data asks of its memory."""

from dataclasses import dataclass
from itertools import product

from videodit.config.specs import Config
from videodit.core.shapes import ClipShape
from videodit.inputs.sources import RAW_KINDS, fitted_to, has_kind, is_resident, open_sources


@dataclass(frozen=True)
class Workload:
    shape: ClipShape
    """Of the largest bucket."""
    encodes: bool
    """Whether its samples have yet to pass through the encoders."""
    kept: int
    """How many are encoded once and kept. With 0, each step reads its own."""

    @classmethod
    def of(cls, config: Config) -> tuple[Config, "Workload"]:
        """With the config as that data completes it. Without `data.train`, it is one clip."""
        data, tokens = config.data, config.model.geometry().tokens
        if data.train is None and not data.synthetic:
            sizes = product(data.all_buckets.lengths, data.all_buckets.sizes)
            shapes = [ClipShape(frames, *size, data.fps) for frames, size in sizes]
            return config.with_sound(True), cls(max(shapes, key=tokens), True, data.demo_clips)
        sources = open_sources(config, "train")
        shape = max((shape for source in sources for shape in source.census.counts), key=tokens)
        count = config.global_batch_size if data.repeat_batch else sum(map(len, sources))
        kept = count if is_resident(config, sources) else 0
        return fitted_to(config, sources), cls(shape, has_kind(sources, *RAW_KINDS), kept)

    @property
    def keeps_encoders(self) -> bool:
        return self.encodes and not self.kept
