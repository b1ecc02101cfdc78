"""The LightningDataModule: each item is everything that this rank needs for one optimizer step."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice, zip_longest
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from videodit.config.specs import Config
from videodit.core import signals
from videodit.core.batch import Batch, Clip, Conditions, EncodedClip
from videodit.core.console import warn
from videodit.core.device import Compute
from videodit.core.errors import EXPECTED, Unusable, UserError
from videodit.data.encoded import read_prompt
from videodit.data.shards.index import Skip
from videodit.data.skips import check_skips
from videodit.data.source import SampleRef, ShardSource
from videodit.data.stream import StepSamples, Stream
from videodit.inputs.sources import has_kind, open_sources, open_stream
from videodit.media.frames import View
from videodit.models.encoders import Encoders
from videodit.parallel.mesh import Mesh

_SKIPS_SHOWN = 20  # for each source at start-up; `videodit inspect` lists them all


class VideoData(LightningDataModule):
    """Constructing it finds, packs and indexes the data, and loads no weights."""

    def __init__(self, config: Config, compute: Compute, mesh: Mesh) -> None:
        super().__init__()
        self._mesh = mesh
        self.config, self.encoders = config, Encoders(config.model, compute)
        self.sources, self.val_sources = open_sources(config, "train"), open_sources(config, "val")
        self.stream = open_stream(config, self.sources)
        self.first_step = 1
        few = sum(map(len, self.sources)) <= config.data.keep_encoded
        self.resident = config.data.repeat_batch or (few and not self.stream.views.is_random)
        self.truncated: set[str] = set()
        self._kept: dict[tuple[SampleRef, View], EncodedClip] = {}
        self._failed: dict[int, set[Skip]] = {}

        everything = self.sources + self.val_sources
        decodes = has_kind(everything, "media", "prompt", "primus_frames")
        config.model.check_encoder_files(
            codec=decodes or bool(config.validation.every), text=decodes
        )
        self._overflows = config.model.caption_overflow() if decodes else None
        for source in everything:
            for skip in islice(source.skips(), _SKIPS_SHOWN):
                warn(f"skipping {skip}")
            if (more := sum(source.census.skips) - _SKIPS_SHOWN) > 0:
                warn(f"and {more:,} more of {source.pattern}, which `videodit inspect` lists")

    @property
    def fingerprint(self) -> list[str]:
        return [source.census.fingerprint for source in self.sources]

    @property
    def skipped(self) -> int:
        known = sum(sum(source.census.skips) for source in self.sources + self.val_sources)
        return known + sum(map(len, self._failed.values()))

    def use_batch_of(self, config: Config) -> None:
        self.config, self.stream = config, open_stream(config, self.sources)

    def count_truncated(self) -> None:
        self.truncated = set().union(*self._mesh.world.share(self.truncated))

    def train_dataloader(self) -> DataLoader[Any]:
        config = self.config
        steps = range(self.first_step, config.trainer.max_steps + 1)
        slots = self._mesh.slots(config.global_batch_size)
        # Workers only decode: the encoders stay in this process, on its device.
        dataset = _Steps(self.stream, steps, slots, self._encode_once if self.resident else _decode)
        workers = 0 if self.resident else config.data.num_workers
        return DataLoader(
            dataset,
            batch_size=None,
            num_workers=workers,
            collate_fn=_unchanged,
            # A fork server's workers would outlive a run that is killed.
            multiprocessing_context="fork" if workers else None,
            worker_init_fn=lambda _: signals.obey_only_parent(),
        )

    def transfer_batch_to_device(
        self, batch: StepSamples[Any] | Exception, device: torch.device, dataloader_idx: int
    ) -> list[Batch]:
        """Encode the step's clips, and group them into micro-batches."""

        def skipped() -> list[tuple[int, Skip]]:
            if isinstance(batch, Exception):
                raise batch
            return batch.skipped

        # All ranks hear of every failure, so they count alike and stop together.
        self._count_failures(chain.from_iterable(self._mesh.world.on_all(skipped)))
        assert not isinstance(batch, Exception)
        clips = batch.samples if self.resident else [self._encode(c) for c in batch.samples]
        size = self.config.data.batch_size
        return [
            Batch.collate(batch.slots[first : first + size], clips[first : first + size])
            for first in range(0, len(clips), size)
        ]

    def validation_clips(self, count: int) -> list[tuple[Clip | EncodedClip, EncodedClip]]:
        """The first ones that can be read, taking the sources in turn: as read, and encoded."""
        sources, view, clips = self.val_sources or self.sources, self.stream.views.fixed, []
        rows = zip_longest(*(source.samples() for source in sources))
        for sample in (sample for row in rows for sample in row if sample is not None):
            try:
                clip = sample.read(view)
            except Unusable as reason:
                warn(f"not validating on {sample.name}: {reason}")
                continue
            self._kept[sample, view] = self._encode(clip)
            clips.append((clip, self._kept[sample, view]))
            if len(clips) == count:
                break
        if not clips:
            raise UserError(f"no sample of {sources[0].pattern} can be read: repair them")
        return clips

    def embed(self, prompt: str) -> Conditions:
        """From an encoded source that has it, so that the text encoder need not load."""
        for source in self.sources + self.val_sources:
            for made in source.census.encodings:
                assert isinstance(source, ShardSource)
                if stored := read_prompt(source.shards[0], prompt, made["text"]):
                    return self.encoders.ready_conditions(stored)
        return self.encoders.text.encode(prompt)

    def _encode_once(self, sample: SampleRef, view: View) -> EncodedClip:
        if (sample, view) not in self._kept:
            self._kept[sample, view] = self._encode(sample.read(view))
        return self._kept[sample, view]

    def _encode(self, clip: Clip | EncodedClip) -> EncodedClip:
        if isinstance(clip, EncodedClip):
            return self.encoders.ready(clip)
        if self._overflows and self._overflows(clip.caption):
            self.truncated.add(clip.name)
        latents = self.config.task.encode_latents(clip, self.encoders)
        conditions = self.encoders.text.encode(clip.caption)
        return EncodedClip(clip.name, clip.caption, clip.shape, latents, conditions)

    def _count_failures(self, failures: Iterable[tuple[int, Skip]]) -> None:
        for number, skip in failures:
            source, failed = self.sources[number], self._failed.setdefault(number, set())
            if skip not in failed:
                failed.add(skip)
                warn(f"skipping {skip}")
                known, limit = sum(source.census.skips), self.config.data.max_skip_share
                check_skips(source.pattern, len(source) + known, known + len(failed), failed, limit)


class _Steps(Dataset[Any]):
    def __init__(
        self,
        stream: Stream,
        steps: range,
        slots: Sequence[int],
        read: Callable[[SampleRef, View], Any],
    ) -> None:
        self._stream, self._steps, self._slots, self._read = stream, steps, slots, read

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: int) -> StepSamples[Any] | Exception:
        try:
            return self._stream.read_step(self._steps[index], self._slots, self._read)
        except EXPECTED as error:
            return error  # raised in a worker, it would arrive with a traceback in its message


def _decode(sample: SampleRef, view: View) -> Clip | EncodedClip:
    return sample.read(view)


def _unchanged(item: Any) -> Any:
    return item
