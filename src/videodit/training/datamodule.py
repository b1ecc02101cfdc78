"""The LightningDataModule: each item is everything that this rank needs for one optimizer step."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.profiler import record_function
from torch.utils.data import DataLoader, Dataset

from videodit.config.specs import Config
from videodit.core import signals
from videodit.core.batch import Batch, Clip, EncodedClip
from videodit.core.console import warn
from videodit.core.device import Compute
from videodit.core.errors import EXPECTED, Unusable
from videodit.data.shards.index import Skip
from videodit.data.skips import check_skips
from videodit.data.source import SampleRef
from videodit.data.stream import StepSamples, Stream
from videodit.inputs.held_out import HeldOut
from videodit.inputs.samples import SampleEncoder
from videodit.inputs.sources import (
    RAW_KINDS,
    fitted_to,
    has_kind,
    is_resident,
    open_sources,
    open_stream,
)
from videodit.media.frames import View
from videodit.parallel.mesh import Mesh

_SKIPS_SHOWN = 20  # for each source at start-up; `videodit inspect` lists them all


class VideoData(LightningDataModule):
    """Constructing it finds, packs and indexes the data, and loads no weights."""

    def __init__(self, config: Config, compute: Compute, mesh: Mesh) -> None:
        super().__init__()
        self._mesh = mesh
        self.sources = open_sources(config, "train")
        self.config = config = fitted_to(config, self.sources)
        self.val_sources, self._roles = open_sources(config, "val"), config.task.needs.roles
        self.stream = open_stream(config, self.sources)
        self.first_step = 1
        self.resident = is_resident(config, self.sources)
        self.truncated: set[str] = set()
        self._failed: dict[int, set[Skip]] = {}

        everything = self.sources + self.val_sources
        self.encoder = SampleEncoder(config, compute, everything)
        self.held_out = HeldOut(config, self.val_sources or self.sources, self.encoder)
        self._kept, self.frechet = self.held_out.kept, config.validation.frechet(compute.device)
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
        self.truncated = set().union(*self._mesh.world.share(self.encoder.truncated))

    def encode_ahead(self) -> None:
        """Before the model loads, so that encoders with nothing left to do make room for it."""
        config, settings = self.config, self.config.validation
        if not self.resident and has_kind(self.sources, *RAW_KINDS):
            return
        if config.data.repeat_batch:
            self.stream.read_step(1, self._mesh.slots(config.global_batch_size), self._encode_once)
        elif self.resident:
            for sample in (sample for source in self.sources for sample in source.samples()):
                with suppress(Unusable):  # it is counted when its turn comes
                    self._encode_once(sample, self.stream.views.fixed)
        if settings.every:
            self.held_out.encode_ahead(max(settings.clips, settings.loss_clips))
        self.encoder.release(keep_codecs=bool(settings.every))

    def train_dataloader(self) -> DataLoader[Any]:
        config = self.config
        steps = range(self.first_step, config.trainer.max_steps + 1)
        slots = self._mesh.slots(config.global_batch_size)
        # Workers only decode: the encoders stay in this process, on its device.
        read = self._encode_once if self.resident else partial(_decode, self._roles)
        dataset = _Steps(self.stream, steps, slots, read)
        workers = 0 if self.resident else config.data.num_workers
        return DataLoader(
            dataset,
            batch_size=None,
            num_workers=workers,
            collate_fn=_unchanged,
            pin_memory=not self.resident and self.encoder.encoders.compute.device.type == "cuda",
            # A fork server's workers would outlive a run that is killed.
            multiprocessing_context="fork" if workers else None,
            worker_init_fn=lambda _: signals.obey_only_parent(),
        )

    def transfer_batch_to_device(
        self, batch: StepSamples[Any] | Exception, device: torch.device, dataloader_idx: int
    ) -> list[Batch]:
        """Encode the step's clips, and group them into micro-batches."""

        batches: list[Batch] = []

        def collate() -> list[tuple[int, Skip]]:
            if isinstance(batch, Exception):
                raise batch
            clips, size = [], self.config.data.batch_size
            for sample, slot in zip(batch.samples, batch.slots, strict=True):
                encoded = sample if self.resident else self.encoder.encode(sample, slot)
                clips.append(self.encoder.with_caption_dropout(encoded, slot))
            for span in (slice(first, first + size) for first in range(0, len(clips), size)):
                negative = self.encoder.method_negative
                batches.append(Batch.collate(batch.slots[span], clips[span], negative))
            return batch.skipped

        # All ranks hear of every failure, so they count alike and stop together.
        with record_function("encode"):
            self._count_failures(chain.from_iterable(self._mesh.world.on_all(collate)))
        return batches

    def _encode_once(self, sample: SampleRef, view: View) -> EncodedClip:
        if (sample, view) not in self._kept:
            self._kept[sample, view] = self.encoder.encode(sample.read(view, self._roles))
        return self._kept[sample, view]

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


def _decode(roles: Sequence[str], sample: SampleRef, view: View) -> Clip | EncodedClip:
    return sample.read(view, roles)


def _unchanged(item: Any) -> Any:
    return item
