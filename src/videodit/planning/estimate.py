"""Estimating a run's sizes, and its peak memory in each of its phases."""

import math
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise, product

import torch

from videodit.assembly import meta_model
from videodit.config.specs import Config
from videodit.core.device import Compute, peak_memory
from videodit.core.shapes import ClipShape
from videodit.data.open import RAW_KINDS, has_kind, is_resident, keeps_on_host, open_sources
from videodit.data.source import Source
from videodit.methods.method import STUDENT
from videodit.models import vision_language
from videodit.models.blocks.wrap import describe_level
from videodit.planning.dry_run import DryRunResult, codec_peak, dry_run, scoring_peak
from videodit.planning.memory_tracker import Bytes
from videodit.runs.checkpoints import FILE_BYTES
from videodit.runs.settings import with_data, with_start

GIB = 2**30
_CUDA_BYTES, _ALLOCATOR_SHARE = GIB, 0.05
"""Allowances for what no tensor holds: CUDA's context and workspaces, and the allocator's gaps."""
_MALLOC_SHARE, _RUNNING_BYTES = 0.2, 80 * 2**20
"""Allowances on a CPU: malloc's gaps, and the libraries and threads that a real step starts."""
USABLE_SHARE = 0.9
"""How much of a device `auto` fills, since an estimate can be a tenth too low."""
_STAGED_SHARE = 0.2
"""How much of a text encoder a rank moves at once, as it loads or streams: UMT5's embedding."""
_BATCHES_AHEAD = 2
"""How many steps each data worker prefetches, which is the DataLoader's default."""


@dataclass(frozen=True)
class Workload:
    """The facts about a run's data that its memory depends on."""

    shape: ClipShape
    """The largest bucket."""
    encodes: bool
    """Whether its samples have yet to pass through the encoders."""
    kept: int
    """How many samples are encoded once and kept. With 0, each step reads its own."""
    previews: int = 1
    """How many videos a validation samples."""
    encodes_apart: bool = False
    """Whether `videodit encode` is to run first, on the same card."""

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
            workload = cls(max(shapes, key=tokens), True, data.demo_clips or 1)
            return with_start(config).with_sound(True), workload
        sources = open_sources(config.data_settings, "train")
        config, workload = with_data(config, sources), cls.of_sources(config, sources)
        val, settings = open_sources(config.data_settings, "val"), config.validation
        count = sum(map(len, val or sources))
        if not (settings.every_prompt and has_kind(val, "prompt")):
            count = min(count, settings.clips)
        return config, replace(workload, previews=count)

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


@dataclass(frozen=True)
class Sizes:
    """The numbers of parameters and quantized layers of one role, such as the student."""

    parameters: int
    trained: int
    quantized_layers: int


@dataclass(frozen=True)
class Estimate:
    """What a run will need. `videodit plan --json` writes these fields."""

    compute_dtype: str
    on_gpu: bool
    roles: dict[str, Sizes]
    tokens: int
    step_flops: float
    checkpoint_bytes: int
    at_rest: Bytes
    """What one rank's weights and optimizer state take between steps."""
    phases: dict[str, Bytes]
    """The peak of one rank's tensors in each phase, such as `training` or `decoding`."""
    process_bytes: int
    """What each rank takes of the host before it has any tensor."""
    ranks_per_node: int
    checkpointing: str
    """The mode of activation checkpointing, which under `auto` is the one that was chosen."""
    level: float
    """The checkpointing level that `auto` chose, from 0 (full) to 3 (none). Other modes have 0."""
    recomputed_flops: float
    """The FLOPs that activation checkpointing repeats in a step, on top of `step_flops`."""
    forward_flops: float
    """Those of the student's forward pass over one clip."""

    def gpu_bytes(self, phase: str | None = None) -> int:
        """Return what each GPU needs, allowances included, in one phase or in the whole run."""
        peak = max(own.device for name, own in self.phases.items() if phase in (name, None))
        return with_allowances(peak)

    def node_bytes(self, phase: str | None = None) -> int:
        """Return the host memory that each node needs, in one phase or in the whole run."""
        peaks = (own for name, own in self.phases.items() if phase in (name, None))
        computing = 0 if self.on_gpu else 1 + _MALLOC_SHARE
        tensors = max(own.host + own.device * computing for own in peaks)
        return self.ranks_per_node * round(self.process_bytes + tensors)


def estimate(config: Config, workload: Workload, device_bytes: int | None = None) -> Estimate:
    """Estimate a run on GPUs, whatever this machine has, unless `trainer.accelerator=cpu`.

    Activation checkpointing's `auto` takes what fits `device_bytes`, and without those is `full`.
    """
    on_gpu, dtype = config.trainer.accelerator != "cpu", config.precision.compute_dtype
    compute = Compute.resolve("cpu", "bf16" if on_gpu and dtype == "auto" else dtype)
    roles, process = {name: _sizes(config, name) for name in config.method.roles()}, _process()
    mode, room, level = config.trainer.activation_checkpointing, 0, 0.0
    if mode == "auto" and device_bytes:
        room = round((USABLE_SHARE * device_bytes - _CUDA_BYTES * on_gpu) / (1 + _ALLOCATOR_SHARE))
    measured = dry_run(config, compute, workload.shape, room)
    encoders = encoder_bytes(config, compute)
    beside = _beside_the_model(config, workload, encoders, measured.clip_bytes)
    training = measured.training_peaks[0]
    if room:
        level, training = _highest_level(measured.training_peaks, room - beside.device)
    checkpoint = _checkpoint_bytes(config, roles, measured)

    family, shape, validation = config.model, workload.shape, config.validation
    at_rest, phases = measured.at_rest + beside, {}
    if workload.encodes or workload.encodes_apart:
        others = at_rest if workload.keeps_encoders else sum(encoders.values(), Bytes())
        staged = round(_STAGED_SHARE * encoders.get("text", Bytes()).device)
        phases["encoding"] = others + Bytes(codec_peak(family, shape, decodes=False), staged)
    phases["training"] = training + beside
    if validation.every:
        decoding = codec_peak(family, shape, decodes=True, tiled=validation.tiled_decoding)
        shown = 2 * _pixels(shape) * min(validation.clips, validation.videos)
        phases["sampling"] = measured.sampling + beside
        phases["decoding"] = at_rest + Bytes(decoding)
        judge = vision_language.DEFAULT_BYTES * (config.judge == vision_language.DEFAULT)
        phases["scoring"] = at_rest + Bytes(judge, shown + scoring_peak(shape))
    phases["saving"] = at_rest + Bytes(0, _saving(config, roles, checkpoint))
    return Estimate(
        compute_dtype=compute.dtype_name,
        on_gpu=on_gpu,
        roles=roles,
        tokens=family.geometry().tokens(shape),
        step_flops=measured.flops * config.global_batch_size,
        checkpoint_bytes=checkpoint,
        at_rest=measured.at_rest,
        phases=phases,
        process_bytes=process,
        ranks_per_node=config.trainer.devices,
        checkpointing=describe_level(level) if mode == "auto" else mode,
        level=level,
        recomputed_flops=_recomputed(config, level, measured) * config.global_batch_size,
        forward_flops=measured.forward_flops,
    )


def print_level() -> None:
    """Print the level of `auto` for the arguments of `estimate`, which the parent run pipes in."""
    print(estimate(*pickle.load(sys.stdin.buffer)).level)


def with_allowances(tensor_bytes: int) -> int:
    """Return the GPU memory that this many bytes of tensors need."""
    return math.ceil(tensor_bytes * (1 + _ALLOCATOR_SHARE)) + _CUDA_BYTES


def _highest_level(peaks: Sequence[Bytes], room: int) -> tuple[float, Bytes]:
    """Return the level that fits, in whole hundredths, and its peak.

    Between two levels the peak is convex in the share of blocks, so a straight line bounds it.
    """
    for level, (low, high) in enumerate(pairwise(peaks)):
        if high.device > room:
            share = max(0, 100 * (room - low.device) // max(1, high.device - low.device)) / 100
            return level + share, low + Bytes(int(share * (high.device - low.device)))
    return len(peaks) - 1, peaks[-1]


def _recomputed(config: Config, level: float, measured: DryRunResult) -> float:
    """Return the FLOPs that one clip's step computes twice, counting no layer as kept by name."""
    if (kept := config.trainer.kept) is None:
        return 0.0
    (linears, attention), kinds = measured.checkpointed_flops, {*kept[0], *kept[1]}
    attention *= max(0, 1 - level) * ("attention" not in kinds)
    return attention + linears * min(1, max(0, 2 - level)) * ("matmul" not in kinds)


def encoder_bytes(config: Config, compute: Compute) -> dict[str, Bytes]:
    """Return what each loaded encoder takes of the device and of the host."""
    sizes = {name: Bytes(n) for name, n in config.model.encoder_bytes(compute.dtype).items()}
    if config.data.offload_text_encoder and config.trainer.accelerator != "cpu":
        whole = sizes.get("text", Bytes()).device
        sizes["text"] = Bytes(round(_STAGED_SHARE * whole), whole)
    return sizes


def _beside_the_model(
    config: Config, workload: Workload, encoders: dict[str, Bytes], clip_bytes: int
) -> Bytes:
    """Return the bytes of the encoders that stay loaded, and of the cached and prefetched clips."""
    settings, pixels = config.validation, _pixels(workload.shape)
    staying = ("codec", "sound") if settings.every else ()
    loaded = (n for name, n in encoders.items() if workload.keeps_encoders or name in staying)
    found = sum(loaded, Bytes())
    val_clips = max(settings.clips, settings.loss_clips) if settings.every else 0
    own = config.global_batch_size // config.mesh_shape.data
    if workload.kept:
        val_clips, encoded = min(val_clips, workload.kept), workload.kept
        if config.data.val:  # otherwise validation's clips are among those that are kept
            encoded += val_clips
        if keeps_on_host(config.data_settings, workload.kept):
            in_use = (val_clips + own) * clip_bytes
            return found + Bytes(in_use, encoded * clip_bytes + val_clips * pixels)
        return found + Bytes(encoded * clip_bytes, val_clips * pixels)
    ahead = own * (1 + _BATCHES_AHEAD * config.data.num_workers)
    read = ahead * (pixels if workload.encodes else clip_bytes)
    return found + Bytes((own + val_clips) * clip_bytes, read + val_clips * pixels)


def _pixels(shape: ClipShape) -> int:
    return 3 * shape.frames * shape.height * shape.width


def _sizes(config: Config, name: str) -> Sizes:
    own = config.role(name)
    meta_models = [
        meta_model(own.model, own.precision, *each) for each in config.trainables(name).items()
    ]
    parameters = [parameter for model, _ in meta_models for parameter in model.parameters()]
    return Sizes(
        sum(parameter.numel() for parameter in parameters),
        sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        sum(len(prepared) for _, prepared in meta_models),
    )


def _checkpoint_bytes(config: Config, roles: dict[str, Sizes], measured: DryRunResult) -> int:
    total = 0.0
    for name, state in measured.state_per_parameter.items():
        sizes, trainables = roles[name], config.trainables(name)
        if config.role(name).trainable.lora:
            total += 4 * sizes.trained
        else:
            trained_experts = sum(trainable is not None for trainable in trainables.values())
            total += 4 * sizes.parameters * trained_experts / len(trainables)
        if name == STUDENT and config.ema.decay:
            total += 4 * sizes.trained
        if config.checkpoint.optimizer:
            total += state * sizes.trained
    return round(total)


def _saving(config: Config, roles: dict[str, Sizes], checkpoint: int) -> int:
    """Return the host's bytes while saving: one file, or a rank's whole share if asynchronous."""
    share = checkpoint // (config.trainer.devices * config.trainer.num_nodes)
    export = 0
    if config.callbacks.get("export"):
        export = min(FILE_BYTES, 4 * roles[STUDENT].parameters)
    if config.checkpoint.asynchronous:
        return max(share, export)
    if config.trainer.accelerator == "cpu":  # a checkpoint is written from the tensors themselves
        return export
    return max(min(FILE_BYTES, share), export)


@cache
def _process() -> int:
    """Return a rank's host bytes without tensors: this process's, before its first dry run."""
    return peak_memory(torch.device("cpu")) + _RUNNING_BYTES
