"""`videodit.samples`: each sample as the model sees it. `videodit inspect` shows the same."""

from collections.abc import Iterator
from itertools import islice

from videodit.core.batch import Clip, to_pixels
from videodit.core.console import warn
from videodit.core.device import Compute
from videodit.core.errors import Unusable
from videodit.core.seeding import Slot, derive_seed
from videodit.data.open import Split
from videodit.data.reader import VISUAL_EXTRAS
from videodit.data.rules import DataSettings
from videodit.data.shards.index import Skip
from videodit.data.source import Failure, SampleRef, Source
from videodit.models.encoders import Encoders


class Viewer:
    """Reads samples with all of their pictures, and decodes those that are latents."""

    def __init__(self, settings: DataSettings, compute: Compute) -> None:
        self._settings, self._encoders = settings, Encoders(settings.model, compute)

    def read(self, sample: SampleRef, split: Split, number: int) -> tuple[Clip, str]:
        """Return a sample, and any remark on it, or raise `Unusable`. `number` seeds its view."""
        views, slot = self._settings.data.views, derive_seed(self._settings.seed, "inspect")
        view = views.draw(Slot(slot, number, 0)) if split == "train" else views.fixed
        try:
            clip, remark = sample.read(view, VISUAL_EXTRAS), ""
        except Unusable as reason:  # a task that does not use that extra still has the sample
            clip, remark = sample.read(view, self._settings.task.needs.roles), str(reason)
        if isinstance(clip, Clip):
            return clip, remark
        if not all(map(self._settings.model.is_downloaded, ("codec", "sound"))):
            return Clip(clip.name, clip.caption, clip.shape, None), "latents, and no VAE is at hand"
        ready, encoders = self._encoders.ready(clip), self._encoders
        video = encoders.codec.decode(self._settings.task.video(ready.latents, ready.conditions))
        sound = encoders.heard(ready.latents, ready.conditions)
        pixels = to_pixels(video).cpu()
        return Clip(clip.name, clip.caption, clip.shape, pixels, sound=sound), "from latents"


class Samples:
    """The samples of a split in stored order, each decoded when it is asked for."""

    def __init__(self, sources: list[Source], split: Split, viewer: Viewer) -> None:
        self._sources, self._split, self._viewer = sources, split, viewer
        self._failed = dict[Failure, None]()

    def __len__(self) -> int:
        return sum(map(len, self._sources))

    def __iter__(self) -> Iterator[Clip]:
        for number, sample in enumerate(self._references()):
            try:
                yield self._viewer.read(sample, self._split, number)[0]
            except Unusable as reason:
                self._failed[skip := Failure.of(sample, reason)] = None
                warn(f"skipping {skip}")

    def __getitem__(self, number: int) -> Clip:
        number = range(len(self))[number]
        sample = next(islice(self._references(), number, None))
        return self._viewer.read(sample, self._split, number)[0]

    def skips(self) -> list[Skip]:
        """Return the `name` and `reason` of each unusable file or sample, as far as is known."""
        known = (skip for source in self._sources for skip in [*source.skips(), *source.unused()])
        return [*known, *self._failed]

    def _references(self) -> Iterator[SampleRef]:
        return (sample for source in self._sources for sample in source.samples())
