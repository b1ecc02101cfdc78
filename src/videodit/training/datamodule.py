"""The LightningDataModule: each item is everything that this rank needs for one optimizer step."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice, zip_longest
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from videodit.config.specs import Config
from videodit.core.batch import Batch, Clip, EncodedClip
from videodit.core.console import warn
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.data.index import Skip
from videodit.data.source import SampleRef, Source, demo_video
from videodit.data.stream import StepSamples, Stream
from videodit.media.read import UnusableVideo
from videodit.models.family import Encoders


class VideoData(LightningDataModule):
    """Constructing it finds, packs and indexes the data, and loads no weights."""

    encoders: Encoders

    def __init__(self, config: Config, compute: Compute) -> None:
        super().__init__()
        self.config, self.compute, data = config, compute, config.data
        self.sources = self._open("data.train", data.train or [str(demo_video(data.shape))])
        self.val_sources = self._open("data.val", data.val or [])
        self.stream = Stream(
            self.sources,
            data.weights,
            seed=config.seed,
            global_batch_size=config.global_batch_size,
            shuffle_buffer=data.shuffle_buffer,
        )
        self.first_step = 1
        self.resident = sum(map(len, self.sources)) <= data.keep_encoded
        self._kept: dict[SampleRef, EncodedClip] = {}
        self.skipped: set[Skip] = set()
        for source in self.sources + self.val_sources:
            self._report(source.skipped)

    @property
    def fingerprint(self) -> list[int]:
        return [source.fingerprint for source in self.sources]

    def setup(self, stage: str) -> None:
        self.encoders = self.config.model.load_encoders(self.compute)

    def train_dataloader(self) -> DataLoader[Any]:
        config = self.config
        steps = range(self.first_step, config.trainer.max_steps + 1)
        slots = config.strategy.slots(config.global_batch_size)
        # Workers only decode: the encoders stay in this process, on its device.
        decode = partial(SampleRef.read, shape=config.data.shape)
        read = self._encode_once if self.resident else decode
        workers = 0 if self.resident else config.data.num_workers
        dataset = _Steps(self.stream, steps, slots, read)
        return DataLoader(
            dataset,
            batch_size=None,
            num_workers=workers,
            collate_fn=_unchanged,
            # A fork server's workers would outlive a run that is killed.
            multiprocessing_context="fork" if workers else None,
        )

    def transfer_batch_to_device(
        self, batch: StepSamples[Any] | UserError, device: torch.device, dataloader_idx: int
    ) -> list[Batch]:
        """Encode the step's clips, and group them into micro-batches."""
        if isinstance(batch, UserError):
            raise batch
        self._report(batch.skipped)
        clips = batch.samples if self.resident else [self._encode(c) for c in batch.samples]
        size = self.config.data.batch_size
        return [
            Batch.collate(batch.slots[first : first + size], clips[first : first + size])
            for first in range(0, len(clips), size)
        ]

    def validation_clips(self, count: int) -> list[tuple[Clip, EncodedClip]]:
        """The first ones that decode, taking the sources in turn."""
        sources = self.val_sources or self.sources
        queues = [source.samples() for source in sources]
        in_turn = (ref for row in zip_longest(*queues) for ref in row if ref is not None)
        clips = list(islice(filter(None, map(self._validation_clip, in_turn)), count))
        if not clips:
            raise UserError(f"no clip of {sources[0].pattern} can be decoded: repair them")
        return clips

    def _validation_clip(self, ref: SampleRef) -> tuple[Clip, EncodedClip] | None:
        try:
            clip = ref.read(self.config.data.shape)
        except UnusableVideo as reason:
            self._report([Skip(ref.entry.name, str(reason))])
            return None
        if ref not in self._kept:
            self._kept[ref] = self._encode(clip)
        return clip, self._kept[ref]

    def _encode_once(self, ref: SampleRef) -> EncodedClip:
        if ref not in self._kept:
            self._kept[ref] = self._encode(ref.read(self.config.data.shape))
        return self._kept[ref]

    def _encode(self, clip: Clip) -> EncodedClip:
        return self.config.task.encode(clip, self.encoders, self.compute.device)

    def _open(self, key: str, patterns: Sequence[str]) -> list[Source]:
        try:
            return [Source(pattern, self.config.data.shape) for pattern in patterns]
        except UserError as error:
            raise UserError(f"{key}: {error}") from None

    def _report(self, skipped: Sequence[Skip]) -> None:
        for skip in skipped:
            if skip not in self.skipped:
                self.skipped.add(skip)
                warn(f"skipping {skip}")


class _Steps(Dataset[Any]):
    def __init__(
        self, stream: Stream, steps: range, slots: Sequence[int], read: Callable[[SampleRef], Any]
    ) -> None:
        self._stream, self._steps, self._slots, self._read = stream, steps, slots, read

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: int) -> StepSamples[Any] | UserError:
        try:
            return self._stream.read_step(self._steps[index], self._slots, self._read)
        except UserError as error:
            return error  # raised in a worker, it would arrive with a traceback in its message


def _unchanged(item: Any) -> Any:
    return item
