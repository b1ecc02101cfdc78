"""A run's sizes, and its peak memory in each of its phases."""

import math
from dataclasses import dataclass
from functools import cache

import torch

from videodit.assembly import outline
from videodit.config.specs import Config
from videodit.core.device import Compute, peak_memory
from videodit.core.shapes import ClipShape
from videodit.export.diffusers import SHARD_BYTES
from videodit.methods.method import STUDENT
from videodit.planning.rehearsal import Rehearsal, codec_peak, rehearse, scoring_peak
from videodit.planning.tally import Bytes
from videodit.planning.workload import Workload
from videodit.runs.checkpoints import FILE_BYTES

GIB = 2**30
_CUDA_BYTES, _ALLOCATOR_SHARE = GIB, 0.05
"""Allowances for what no tensor holds: CUDA's context and workspaces, and the allocator's gaps."""
_MALLOC_SHARE, _RUNNING_BYTES = 0.2, 80 * 2**20
"""The like on a CPU: malloc's gaps, and the libraries and threads that only a real step starts."""
_BATCHES_AHEAD = 2
"""Of each data worker: the DataLoader's default."""


@dataclass(frozen=True)
class Sizes:
    """Of one role."""

    parameters: int
    trained: int
    quantized_layers: int


@dataclass(frozen=True)
class Estimate:
    compute_dtype: str
    on_gpu: bool
    roles: dict[str, Sizes]
    tokens: int
    step_flops: float
    checkpoint_bytes: int
    at_rest: Bytes
    phases: dict[str, Bytes]
    """The most that one rank's tensors take in each."""
    process_bytes: int
    """What each rank takes of the host before it has any tensor."""
    ranks_per_node: int

    def gpu_bytes(self, phase: str | None = None) -> int:
        """With the allowances. Without `phase`, for the whole run."""
        peak = max(own.device for name, own in self.phases.items() if phase in (name, None))
        return math.ceil(peak * (1 + _ALLOCATOR_SHARE)) + _CUDA_BYTES

    def node_bytes(self, phase: str | None = None) -> int:
        peaks = (own for name, own in self.phases.items() if phase in (name, None))
        computing = 0 if self.on_gpu else 1 + _MALLOC_SHARE
        tensors = max(own.host + own.device * computing for own in peaks)
        return self.ranks_per_node * round(self.process_bytes + tensors)


def estimate(config: Config, workload: Workload) -> Estimate:
    """For GPUs, whatever this machine has, unless the config says `trainer.accelerator=cpu`."""
    on_gpu, dtype = config.trainer.accelerator != "cpu", config.precision.compute_dtype
    compute = Compute.resolve("cpu", "bf16" if on_gpu and dtype == "auto" else dtype)
    roles, process = {name: _sizes(config, name) for name in config.method.roles()}, _process()
    played = rehearse(config, compute, workload.shape)
    checkpoint = _checkpoint_bytes(config, roles, played)
    return Estimate(
        compute_dtype=compute.dtype_name,
        on_gpu=on_gpu,
        roles=roles,
        tokens=config.model.geometry().tokens(workload.shape),
        step_flops=played.flops * config.global_batch_size,
        checkpoint_bytes=checkpoint,
        at_rest=played.at_rest,
        phases=_phases(config, compute, workload, played, _saving(config, roles, checkpoint)),
        process_bytes=process,
        ranks_per_node=config.trainer.devices,
    )


def _phases(
    config: Config, compute: Compute, workload: Workload, played: Rehearsal, saving: int
) -> dict[str, Bytes]:
    family, shape, settings = config.model, workload.shape, config.validation
    encoders, phases = family.encoder_bytes(compute.dtype), {}
    beside = _beside_the_model(config, workload, encoders, played.clip_bytes)
    if workload.encodes:
        alone = Bytes(sum(encoders.values()))
        others = played.at_rest + beside if workload.keeps_encoders else alone
        phases["encoding"] = others + Bytes(codec_peak(family, shape, decodes=False))
    phases["training"] = played.training + beside
    if settings.every:
        decoding = played.at_rest + Bytes(codec_peak(family, shape, True, settings.tiled_decoding))
        shown = 2 * _pixels(shape) * min(settings.clips, settings.videos)
        phases["sampling"] = played.sampling + beside
        phases["decoding"] = decoding + beside
        phases["scoring"] = played.at_rest + beside + Bytes(0, shown + scoring_peak(shape))
    phases["saving"] = played.at_rest + beside + Bytes(0, saving)
    return phases


def _beside_the_model(
    config: Config, workload: Workload, encoders: dict[str, int], clip_bytes: int
) -> Bytes:
    """The encoders that stay, and the clips that wait."""
    settings, pixels = config.validation, _pixels(workload.shape)
    staying = ("codec", "sound") if settings.every else ()
    found = Bytes(
        sum(n for name, n in encoders.items() if workload.keeps_encoders or name in staying)
    )
    held_out = max(settings.clips, settings.loss_clips) * bool(settings.every)
    if workload.kept:  # without data.val, validation's are among them
        held_out = min(held_out, workload.kept)
        encoded = workload.kept + held_out * bool(config.data.val)
        return found + Bytes(encoded * clip_bytes, held_out * pixels)
    own = config.global_batch_size // config.mesh_shape.data
    ahead = own * (1 + _BATCHES_AHEAD * config.data.num_workers)
    read = ahead * (pixels if workload.encodes else clip_bytes)
    return found + Bytes((own + held_out) * clip_bytes, read + held_out * pixels)


def _pixels(shape: ClipShape) -> int:
    return 3 * shape.frames * shape.height * shape.width


def _sizes(config: Config, name: str) -> Sizes:
    own = config.role(name)
    outlines = [outline(own.model, own.precision, *each) for each in config.tunings(name).items()]
    parameters = [parameter for model, _ in outlines for parameter in model.parameters()]
    return Sizes(
        sum(parameter.numel() for parameter in parameters),
        sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        sum(len(prepared) for _, prepared in outlines),
    )


def _checkpoint_bytes(config: Config, roles: dict[str, Sizes], played: Rehearsal) -> int:
    total = 0.0
    for name, state in played.state_per_parameter.items():
        sizes, tunings = roles[name], config.tunings(name)
        in_training = sum(tuning is not None for tuning in tunings.values()) / len(tunings)
        total += 4 * (
            sizes.trained if config.role(name).tuning.lora else sizes.parameters * in_training
        )
        average = 4 * (name == STUDENT and bool(config.ema.decay))
        total += sizes.trained * (average + state * config.checkpoint.optimizer)
    return round(total)


def _saving(config: Config, roles: dict[str, Sizes], checkpoint: int) -> int:
    """The host holds one file at a time, or in the background all of a rank's share."""
    share = checkpoint // (config.trainer.devices * config.trainer.num_nodes)
    export = min(SHARD_BYTES, 4 * roles[STUDENT].parameters) * bool(config.callbacks.get("export"))
    if config.checkpoint.asynchronous:
        return max(share, export)
    return max(min(FILE_BYTES, share) * (config.trainer.accelerator != "cpu"), export)


@cache
def _process() -> int:
    """This one's, before its first rehearsal: it has imported what a rank would."""
    return peak_memory(torch.device("cpu")) + _RUNNING_BYTES
