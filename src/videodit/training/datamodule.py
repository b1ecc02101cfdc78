"""The LightningDataModule: each item is everything that this rank needs for one optimizer step.

A failure is an item like any other, so that `VideoDataModule` can raise it on all ranks at once.
"""

import io
import pickle
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from signal import Signals
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.profiler import record_function
from torch.utils.data import DataLoader, Dataset, get_worker_info

from videodit.config.identity import teacher_sampler
from videodit.config.specs import Config
from videodit.config.validation import NO_DENSE_STEPS
from videodit.core import signals
from videodit.core.batch import Batch, Clip, EncodedClip, Latents
from videodit.core.console import warn, with_progress
from videodit.core.device import Compute, to_device
from videodit.core.errors import EXPECTED, Damaged, RunError, Unusable, UserError
from videodit.core.seeding import derive_seed
from videodit.core.waiting import Abandoned, waiting_for
from videodit.data.encoded import check_fresh
from videodit.data.encoder import SampleEncoder
from videodit.data.hold_out import has_videos, held_out_of, hold_out
from videodit.data.open import (
    RAW_KINDS,
    has_kind,
    is_resident,
    keeps_on_host,
    open_sources,
    open_stream,
    sampled_sources,
)
from videodit.data.shards.tensors import narrowed
from videodit.data.source import Failure, SampleRef, Source, check_skips
from videodit.data.stream import StepSamples, Stream
from videodit.evaluation.frechet import validation_frechet
from videodit.evaluation.judge import Judge
from videodit.files.atomic import write_bytes
from videodit.files.cache import cache_dir
from videodit.files.checksums import digest_of
from videodit.files.tensor_files import tensors_from_bytes, tensors_to_bytes
from videodit.inference.generation import Generator
from videodit.inference.validation_set import ValidationSet
from videodit.media.frames import View
from videodit.methods.method import TEACHER
from videodit.parallel.mesh import Mesh
from videodit.runs.settings import with_data, with_start
from videodit.training.module import TrainingModule
from videodit.training.validation import ValidationBatch

TEACHER_CACHE = "teacher-samples"
_SKIPS_SHOWN = 20  # for each source at start-up; `videodit inspect` lists them all
_TOO_LITTLE_SHARED_MEMORY = (
    "/dev/shm is too small for the data workers' clips, so this process decodes them again, which "
    "is slow: give Docker --shm-size=8g, or set data.num_workers=0"
)
_DEAD_WORKER = (
    "a data worker has died, most often for lack of the host's memory: lower data.num_workers. "
    "The same command resumes the run"
)


class VideoDataModule(LightningDataModule):
    """The LightningDataModule of a config. Creating it indexes the data, and loads no weights.

    Each item of its loader is all that one rank needs for one optimizer step, and the whole run is
    one epoch. `transfer_batch_to_device` encodes an item into a list of micro-batches.
    """

    def __init__(
        self, config: Config, compute: Compute | None = None, mesh: Mesh | None = None
    ) -> None:
        super().__init__()
        if not isinstance(config, Config):
            raise UserError("VideoDataModule takes a config: make one with videodit.compose([...])")
        self._mesh, config = mesh or Mesh(), with_start(config)
        whole = open_sources(config.data_settings, "train")
        self.val_sources = open_sources(with_data(config, whole).data_settings, "val")
        check_fresh(config.data_settings, whole + self.val_sources)
        self.sources, held = hold_out(config.data_settings, whole, self.val_sources)
        self.config = config = with_data(config, self.sources)
        self._held_out = held_out_of(config.data_settings, self.val_sources, held)
        if config.validation.keep_best is True and not (
            self._held_out and config.validation.loss_clips
        ):
            raise UserError(
                "this run keeps its start unless held-out error falls, and has nothing to measure "
                "that on: give data.train two files or prompts at least, or other clips as "
                "data.val, and leave data.hold_out and validation.loss_clips above 0. "
                "validation.keep_best=false exports the last step unchecked"
            )
        self._roles = config.task.needs.roles
        self.stream = open_stream(config.data_settings, self.sources)
        self.resident = is_resident(config.data_settings, self.sources)
        self._on_host = keeps_on_host(config.data_settings, sum(map(len, self.sources)))
        if (
            any(source.stats.has_strengths for source in self.val_sources)
            and not config.trainable.lora
        ):
            raise UserError("data.val asks for a LoRA's strength: add adapter=lora, or remove that")
        self.captions: dict[str, tuple[str, str]] = {}
        """The caption and options of each video that validation writes, by its file's stem."""
        self.truncated: set[str] = set()
        self._failed: dict[int, dict[Hashable, Failure]] = {}
        if compute is not None:  # a user's own Trainer says later where to encode
            self.encode_on(compute)
        for source in self.sources + self.val_sources:
            for skip in islice(source.skips(), _SKIPS_SHOWN):
                warn(f"skipping {skip}")
            if (more := sum(source.stats.skips) - _SKIPS_SHOWN) > 0:
                warn(f"and {more:,} more of {source.pattern}, which `videodit inspect` lists")

    @property
    def fingerprint(self) -> list[str]:
        return [source.stats.fingerprint for source in self.sources]

    @property
    def skipped(self) -> int:
        known = sum(sum(source.stats.skips) for source in self.sources + self.val_sources)
        return known + sum(f.repeats for failed in self._failed.values() for f in failed.values())

    @property
    def loss_is_held_out(self) -> bool:
        """Whether validation's loss is that of clips which never train."""
        return has_videos(self._held_out)

    def encode_on(self, compute: Compute) -> None:
        """Set up the encoders for a device. They load when they are first needed."""
        config = self.config
        self.encoder = SampleEncoder(config.data_settings, compute, self.sources + self.val_sources)
        sampled = self.val_sources or self._held_out or self.sources
        self.validation_set = ValidationSet(config, sampled, self.encoder, self._held_out)
        self._teacher: _TeacherSamples | None = None
        self._kept = self.validation_set.kept
        self._frechet = validation_frechet(config.validation, compute.device)
        self._judge = Judge.of(config, compute) if config.validation.every else None

    def use_batch_of(self, config: Config) -> None:
        self.config, self.stream = config, open_stream(config.data_settings, self.sources)

    def encode_ahead(self) -> None:
        """Encode a small dataset before the model loads, so that the encoders make room for it.

        All ranks must call it. It raises `Stopped` on all of them once a signal reaches any.
        """
        config, settings = self.config, self.config.validation
        self.resident = all(self._mesh.world.all_gather(self.resident))  # hosts' memories differ
        if not self.resident and has_kind(self.sources, *RAW_KINDS):
            return
        self.encoder.keep_between_launches()
        if config.data.repeat_batch:
            self.stream.read_step(1, self._mesh.slots(config.global_batch_size), self._encode_once)
        elif self.resident:
            samples: Iterable[tuple[int, SampleRef]] = (
                (n, sample) for n, source in enumerate(self.sources) for sample in source.samples()
            )
            if self._on_host:  # so many take a while
                samples = with_progress(samples, sum(map(len, self.sources)), "Encoding")
            for number, sample in samples:
                received = self._mesh.world.on_all(partial(self._encode_early, number, sample))
                if cause := signals.strongest(chain.from_iterable(received)):
                    raise signals.Stopped(cause)
        if settings.every or settings.keep_best is True:
            self.validation_set.encode_ahead(max(settings.clips, settings.loss_clips))
        if config.teacher_samples:
            _ = self.validation_set.generator  # which encodes the negative prompt
        self.encoder.release(keep_codecs=bool(settings.every))

    def train_dataloader(self) -> DataLoader[Any]:
        config = self.config
        slots = self._mesh.slots(config.global_batch_size)
        # Workers only decode: the encoders stay in this process, on its device.
        read = self._encode_once if self.resident else self._decode
        dataset = Steps(self.stream, slots, read)
        workers = 0 if self.resident else config.data.num_workers
        return _StepLoader(
            dataset,
            sampler=_StepsLeft(self, config.trainer.max_steps),
            batch_size=None,
            num_workers=workers,
            collate_fn=_unchanged,
            pin_memory=not self.resident and self.encoder.encoders.compute.device.type == "cuda",
            # A fork server's workers would outlive a run that is killed.
            multiprocessing_context="fork" if workers else None,
            worker_init_fn=lambda _: signals.obey_only_parent(),
        )

    def val_dataloader(self) -> DataLoader[Any]:
        """Return a loader of one item, which holds all the validation clips."""
        own: Any = []
        arguments = (self.validation_set, self.config.validation, self._frechet, self._judge)
        self._mesh.world.on_all(lambda: own.append(ValidationBatch(*arguments, self._mesh)))
        self.captions = own[0].captions
        return DataLoader(own, batch_size=None, collate_fn=_unchanged)

    def transfer_batch_to_device(
        self,
        batch: StepSamples[Any] | ValidationBatch | Exception,
        device: torch.device,
        dataloader_idx: int,
    ) -> list[Batch] | ValidationBatch:
        """Encode the step's clips on the device, and group them into micro-batches."""
        if isinstance(batch, ValidationBatch):
            return batch
        batches: list[Batch] = []
        sampled = self._with_teacher_samples(batch) if self.config.teacher_samples else None

        def collate() -> list[tuple[int, Failure]]:
            step = sampled or self._encoded(batch)
            size = len(step.slots) // self.config.micro_batches
            clips = list(map(self.encoder.with_caption_dropout, step.samples, step.slots))
            for span in (slice(first, first + size) for first in range(0, len(clips), size)):
                texts = (self.encoder.method_negative, self.encoder.method_prompts)
                batches.append(Batch.collate(step.slots[span], clips[span], *texts))
            return step.skipped

        # All ranks hear of every failure, so they count alike and stop together.
        with record_function("encode"):
            self._count_failures(chain.from_iterable(self._mesh.world.on_all(collate)))
        return batches

    def _encoded(self, step: StepSamples[Any] | Exception) -> StepSamples[EncodedClip]:
        if isinstance(step, Exception):
            raise step
        if self.resident and not self._on_host:
            return step
        if self.resident:
            device = self.encoder.encoders.compute.device
            return replace(step, samples=[clip.to(device) for clip in step.samples])
        clips = []
        for sample, slot in zip(step.samples, step.slots, strict=True):
            try:
                clips.append(self.encoder.encode(sample, slot))
            except Unusable as reason:
                raise UserError(f"data.train: {sample.name}: {reason}") from None
        return replace(step, samples=clips)

    def _with_teacher_samples(self, item: StepSamples[Any] | Exception) -> StepSamples[EncodedClip]:
        """Encode a step's clips, and give each prompt the teacher's sample as its latents."""
        if self._teacher is None:
            module = self.trainer.lightning_module if self.trainer else None
            if not isinstance(module, TrainingModule):
                raise UserError("prompts need a VideoModule's teacher: use trainer.fit with both")
            sources = sampled_sources(self.config.data_settings, self.sources)
            self._teacher = _TeacherSamples(module, self.validation_set.generator, sources)
        own: list[StepSamples[EncodedClip]] = []
        self._mesh.world.on_all(lambda: own.append(self._encoded(item)))
        (step,) = own
        return replace(step, samples=self._teacher.fill(step.samples, step.sources))

    def _decode(self, sample: SampleRef, view: View) -> Clip | EncodedClip:
        return sample.read(view, self._roles)

    def _encode_once(self, sample: SampleRef, view: View) -> EncodedClip:
        if (sample, view) not in self._kept:
            clip = self.encoder.encode(self._decode(sample, view))
            self._kept[sample, view] = clip.to(torch.device("cpu")) if self._on_host else clip
        return self._kept[sample, view]

    def _encode_early(self, number: int, sample: SampleRef) -> set[Signals]:
        """Encode a sample of the source with this number, and return any signals received."""
        try:
            self._encode_once(sample, self.stream.views.fixed)
        except Unusable as reason:
            self._count_failures([(number, Failure.of(sample, reason))])
        return signals.received()

    def _count_failures(self, failures: Iterable[tuple[int, Failure]]) -> None:
        for number, failure in failures:
            source, failed = self.sources[number], self._failed.setdefault(number, {})
            if failure.place not in failed:
                failed[failure.place] = failure
                warn(f"skipping {failure}")
                known, limit = sum(source.stats.skips), self.config.data.max_skip_share
                skipped = known + sum(each.repeats for each in failed.values())
                check_skips(source.pattern, len(source) + known, skipped, failed.values(), limit)


class _StepsLeft:
    """A sampler of the numbers of the steps that the Trainer has yet to take."""

    def __init__(self, data: VideoDataModule, max_steps: int) -> None:
        self._data, self._max_steps = data, max_steps

    def __len__(self) -> int:
        return self._max_steps  # Lightning counts the steps before a resume as already read

    def __iter__(self) -> Iterator[int]:
        taken = self._data.trainer.global_step if self._data.trainer else 0
        return iter(range(taken + 1, self._max_steps + 1))


@dataclass(frozen=True)
class _Unshared:
    """What a worker sends for a step whose tensors do not fit in shared memory."""

    step: int


class Steps(Dataset[Any]):
    """Maps the number of a step to the samples of this rank's slots."""

    def __init__(
        self, stream: Stream, slots: Sequence[int], read: Callable[[SampleRef, View], Any]
    ) -> None:
        self._stream, self._slots, self._read = stream, slots, read

    def __getitem__(self, step: int) -> StepSamples[Any] | _Unshared | Exception:
        try:
            samples = self._stream.read_step(step, self._slots, self._read)
        except EXPECTED as error:
            return error  # raised in a worker, it would arrive with a traceback in its message
        if get_worker_info() is not None:
            try:
                _Sharing(io.BytesIO()).dump(samples)
            except RuntimeError:
                return _Unshared(step)
        return samples


class _Sharing(pickle.Pickler):
    """Moves an item's tensors to shared memory. torch would, in a thread whose errors are lost."""

    def persistent_id(self, value: Any) -> int | None:
        return id(value.share_memory_()) if isinstance(value, Tensor) else None


class _StepLoader(DataLoader[Any]):
    """A loader that tells Lightning that it resumes exactly. The step is all of its state."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def __iter__(self) -> Any:
        items: Any = super().__iter__()
        if self.num_workers:
            # torch reports a dead worker from a signal handler, even in the middle of an update.
            # Without that, it does so when the worker's item is due.
            torch._C._remove_worker_pids(id(items))
            items._worker_pids_set = False
        return self._watched(items)

    def _watched(self, items: Any) -> Iterator[Any]:
        has_warned = False
        while True:
            try:
                with waiting_for("the next step's data"):
                    item = next(items, None)
                    if isinstance(item, _Unshared):
                        if not has_warned:
                            warn(_TOO_LITTLE_SHARED_MEMORY)
                        item, has_warned = self.dataset[item.step], True
            except Abandoned as error:
                item = error
            except RuntimeError as error:
                if "exited unexpectedly" not in str(error):
                    raise
                item = RunError(_DEAD_WORKER)
            if item is None:
                return
            if isinstance(item, Exception):
                for worker in getattr(items, "_workers", ()):  # a stuck one would hold up the exit
                    worker.kill()
                    worker.join(1)  # one that waits for a dead mount may not end at once
            yield item


def _unchanged(item: Any) -> Any:
    return item


class _TeacherSamples:
    """The teacher's own samples, which stand in for the videos that a file of prompts lacks.

    A prompt is sampled when a step first draws it, and its latents go into the cache. So a run pays
    only for the prompts that it reaches, and later passes, launches and runs pay nothing.
    """

    def __init__(
        self, module: TrainingModule, generator: Generator, sources: Mapping[int, Source]
    ) -> None:
        """`sources` are those of `data.train` that hold prompts, by their number."""
        self._context, self._teacher = module.context, module.denoisers[TEACHER]
        # Those are the student's settings, and a resume may change them.
        sampler = generator.sampler.model_copy(update=NO_DENSE_STEPS | {"paired": False})
        self._generator, self._sources = replace(generator, sampler=sampler), sources
        self._folder = cache_dir(TEACHER_CACHE) / _digest_of_teacher(module)

    def fill(self, clips: list[EncodedClip], sources: list[int]) -> list[EncodedClip]:
        """Return a step's clips, each prompt with its sample. All ranks must call it.

        `sources` has the number of each clip's source.
        """
        mesh, world = self._context.mesh, self._context.world
        files = [self._file(clip, source) for clip, source in zip(clips, sources, strict=True)]
        prompts = {file: clip for file, clip in zip(files, clips, strict=True) if file}
        found: dict[Path, Latents] = {}

        def read() -> set[int]:
            for file in prompts:
                with suppress(FileNotFoundError, Damaged):
                    found[file] = tensors_from_bytes(file.read_bytes(), str(file))
            return {number for number, file in enumerate(prompts) if file not in found}

        # Ranks that split a sample's tokens may not see the same cache, and must sample together.
        lacking, size = world.on_all(read), mesh.sample.size
        by_group = [set().union(*lacking[n : n + size]) for n in range(0, world.size, size)]
        todo = [file for number, file in enumerate(prompts) if number in by_group[mesh.data_rank]]
        for turn in range(max(map(len, by_group))):
            if turn < len(todo):
                file = todo[turn]
                found[file] = self._sample(prompts[file])
                world.on_all(partial(_store, file, found[file], prompts[file].name))
            else:  # sharded ranks must all run every forward pass
                self._sample(clips[0])
                world.on_all(lambda: None)

        device, filled = self._context.compute.device, []
        for clip, path in zip(clips, files, strict=True):
            if path:
                latents = {m: to_device(found[path][m], device).float() for m in clip.latents}
                clip = replace(clip, latents=latents)
            filled.append(clip)
        return filled

    def _file(self, clip: EncodedClip, source: int) -> Path | None:
        """Return where a prompt's sample is kept, or None for a clip that has a video."""
        if source not in self._sources:
            return None
        stats = self._sources[source].stats
        pictures = stats.fingerprint if stats.extra_kinds else None
        name = digest_of(clip.name, clip.caption, clip.shape, pictures)
        return self._folder / f"{name}.safetensors"

    def _sample(self, clip: EncodedClip) -> Latents:
        # The name holds the line's number, so a prompt that is repeated gets another sample.
        seed = derive_seed(self._context.config.seed, "teacher's sample", clip.name, clip.caption)
        return self._generator.latents(self._teacher, clip, seed, 0, self._context.stop_if_asked)


def _store(file: Path, latents: Latents, name: str) -> None:
    if not all(x.isfinite().all() for x in latents.values()):
        raise RunError(f"the teacher's sample of {name} is not finite: lower validation.guidance")
    write_bytes(file, tensors_to_bytes(narrowed(latents)))


def _digest_of_teacher(module: TrainingModule) -> str:
    """Digest all that decides a sample, apart from its prompt."""
    own, context = module.config.role(TEACHER), module.context
    parts = (own.model, own.task, own.precision, own.adapter)
    weights = module.record().base_digests  # they tell apart two exports that had the same path
    return digest_of(
        [(part.identity(), context.code.get(part.target)) for part in parts],
        own.init_from,
        [weights[f"{TEACHER}/{expert}"] for expert in own.model.experts()],
        teacher_sampler(own.validation.model_dump(mode="json")),
        own.seed,
        context.compute.dtype_name,
    )
