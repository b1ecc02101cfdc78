"""A run's own assembly, step and sampler on fake tensors, for the memory that each takes."""

import gc
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from videodit.assembly import assemble, meta_model, rewrap
from videodit.cluster.world import World
from videodit.config.specs import Config
from videodit.core.batch import Batch, EncodedClip, to_model_range, to_pixels
from videodit.core.chunks import LazyChunk, as_chunks
from videodit.core.device import Compute, empty_on_host
from videodit.core.errors import UserError
from videodit.core.pinned import Slabs
from videodit.core.seeding import Slot
from videodit.core.shapes import ClipShape
from videodit.data.generated import SyntheticSource, with_noise_conditions
from videodit.media.frames import View
from videodit.media.similarity import compare
from videodit.methods.method import STUDENT, compute_loss
from videodit.models.blocks.offload import frozen_linears
from videodit.models.denoiser import Denoiser
from videodit.models.encoders import Encoders
from videodit.models.family import Family
from videodit.models.trainable import Trainable
from videodit.parallel import DataParallel, DeepSpeed, FullySharded, SingleDevice, Strategy
from videodit.parallel.local_shards import local
from videodit.parallel.mesh import Mesh
from videodit.parallel.strategy import Limits, StepEngine
from videodit.planning.flops import forward_flops, role_flops
from videodit.planning.memory_tracker import Bytes, MemoryTracker
from videodit.quant import Dense
from videodit.quant.kernels import select_kernel
from videodit.sampling import sample

T = TypeVar("T")

_STEPS_LOOKED_AT = 100
"""How many steps are searched for the busiest one, and for how often each role updates."""
_SCORED_FRAMES = 2
"""Scoring goes frame by frame, so this many and one more give the memory of any length."""


@dataclass(frozen=True)
class DryRunResult:
    """The memory and FLOPs of a run, without its encoders or the clips that it keeps."""

    at_rest: Bytes
    """The weights, the optimizer state and any EMA."""
    training_peaks: list[Bytes]
    """The peak memory of a step as configured, and then at each higher level that `auto` tried."""
    sampling: Bytes
    clip_bytes: int
    """The size of one encoded clip."""
    state_per_parameter: dict[str, float]
    """The bytes of optimizer state that a checkpoint holds for a parameter, by role."""
    flops: float
    """The FLOPs that one clip takes in an average step."""
    checkpointed_flops: tuple[float, float]
    """The FLOPs that full checkpointing repeats for a clip: in the linears, and in attention."""
    forward_flops: float


def dry_run(config: Config, compute: Compute, shape: ClipShape, room: int = 0) -> DryRunResult:
    """Train and sample once on fake tensors. `compute` is the CPU, in the run's dtype.

    Given `room` for that many bytes, it trains again at the levels of `auto` that may fit them.
    """
    for choice in ("auto", "emulated"):  # they test themselves, which takes real tensors
        select_kernel(compute.device, choice)
    on_gpu = config.trainer.accelerator != "cpu"
    with _first_rank(config) as (strategy, mesh), MemoryTracker.faking(pins=on_gpu) as tracker:
        clip = noise_clip(config, compute, shape)
        return _DryRun(config, compute, strategy, mesh, tracker).run(clip, room)


def codec_peak(family: Family, shape: ClipShape, decodes: bool, tiled: bool = False) -> int:
    """Return the bytes that the VAE needs for one clip, beyond its weights."""
    return codec_cost(family, shape, decodes, tiled)[0]


@cache
def codec_cost(family: Family, shape: ClipShape, decodes: bool, tiled: bool) -> tuple[int, int]:
    """Return `codec_peak`, and the FLOPs of the VAE's convolutions."""
    with MemoryTracker.faking() as tracker, tracker.replaying_modules():
        codec = family.outline_codec()
        weights, _ = tracker.now.device, tracker.take_peak()
        if decodes:
            latents = torch.empty(1, *family.geometry().latents.latent_shape(shape))
            to_pixels(codec.decode(latents, tiled))
        else:
            size = (shape.frames, shape.height, shape.width, 3)
            codec.encode(to_model_range(torch.empty(size, dtype=torch.uint8)))
        return tracker.take_peak().device - weights, tracker.convolution_flops


@cache
def scoring_peak(shape: ClipShape) -> int:
    """Return the host memory that scoring a sample against its target takes."""
    import_module("torchmetrics")  # before any tensor that it makes would be fake

    def peak(frames: int) -> int:
        with MemoryTracker.faking() as tracker:
            compare(*torch.empty(2, frames, shape.height, shape.width, 3, dtype=torch.uint8))
            return tracker.take_peak().device

    if shape.frames <= 2 * _SCORED_FRAMES:
        return peak(shape.frames)
    short, longer = peak(_SCORED_FRAMES), peak(_SCORED_FRAMES + 1)
    return short + (longer - short) * (shape.frames - _SCORED_FRAMES)


def noise_clip(config: Config, compute: Compute, shape: ClipShape) -> EncodedClip:
    """Return a clip of noise, with the conditions that the task would give it."""
    (source,) = SyntheticSource(1, shape, config.model.geometry().latents).samples()
    clip = source.read(View())
    assert isinstance(clip, EncodedClip)
    clip = with_noise_conditions(clip, config.data_settings, compute, Slot(0, 0, 0))
    return Encoders(config.model, compute).ready(clip)


def empty_weights(
    family: Family, expert: str, trainable: Trainable | None = None
) -> Iterator[LazyChunk]:
    """Return an expert's weights for `assemble`, as host tensors that hold no values."""
    with _disable_current_modes():  # only the shapes are needed, and this is faster
        tensors = meta_model(family, Dense(), expert, trainable)[0].state_dict().items()
    return as_chunks((name, empty_on_host(x, torch.device("cpu"))) for name, x in tensors)


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


class _DryRun:
    """Rank 0's models and optimizers, which it assembles, trains and samples from."""

    def __init__(
        self,
        config: Config,
        compute: Compute,
        strategy: Strategy,
        mesh: Mesh,
        tracker: MemoryTracker,
    ) -> None:
        self._config, self._compute, self._tracker = config, compute, tracker
        self._strategy, self._mesh, self._unseen = strategy, mesh, Bytes()
        self._wrapper = replace(config.block_wrapper, compile=False, sparse_kernel="auto")
        self._denoisers: dict[str, Denoiser] = {}
        self._step_engines: dict[str, StepEngine] = {}
        self._state: dict[str, float] = {}

    def run(self, clip: EncodedClip, room: int) -> DryRunResult:
        config, tracker = self._config, self._tracker
        for name, role in config.method.roles().items():
            self._denoisers[name] = self._assembled(name)
            if role.trains:
                self._step_engines[name] = self._step_engine(name)
        gc.collect()
        at_rest, _ = tracker.now, tracker.take_peak()

        steps = [tuple(config.method.updates(n + 1)) for n in range(_STEPS_LOOKED_AT)]
        busiest = max(steps, key=len)
        slots = [Slot(0, steps.index(busiest) + 1, n) for n in range(config.data.batch_size)]
        text = config.model.geometry().latents.text_tensors
        negative = {tensor.name: clip.conditions[tensor.name] for tensor in text}
        texts = (negative, dict.fromkeys(config.method.other_prompts, negative))
        batches = [
            Batch.collate(slots, [clip] * len(slots), *texts) for _ in range(config.micro_batches)
        ]
        shares = Counter(role for roles in steps for role in roles)
        counts = [self._update(role, batches, shares[role] / len(steps)) for role in busiest]
        flops, linears, attention = map(sum, zip(*counts, strict=True))
        peaks = [tracker.take_peak()]
        while len(peaks) <= config.block_wrapper.highest_level and peaks[-1].device < room:
            for denoiser in self._denoisers.values():
                rewrap(denoiser, self._wrapper.at_level(len(peaks)))
            for name in busiest:
                self._update(name, batches)
            peaks.append(tracker.take_peak())
        forward, _ = forward_flops(config.model, batches[0])
        del batches
        tracker.take_peak()

        if config.validation.every:
            student, sampler = self._denoisers[STUDENT], config.validation
            guidance = sampler.guide(list(student.windows), negative)
            inputs = (clip.latents, clip.conditions, [1.0, 0.0], guidance)
            sample(student, *inputs, paired=sampler.paired)
        size = bytes_of((clip.latents | clip.conditions).values())
        more = self._unseen + Bytes(-size)
        sampling = tracker.take_peak() + more
        peaks, repeated = [peak + more for peak in peaks], (linears, attention)
        work = (flops, repeated, forward)
        return DryRunResult(at_rest + more, peaks, sampling, size, self._state, *work)

    def _assembled(self, name: str) -> Denoiser:
        config, own = self._config, self._config.role(name)
        trainables = config.trainables(name)
        # The run's own kernels may not work here.
        kernels = (key for key in type(own.precision).model_fields if key.endswith("kernel"))
        denoiser = assemble(
            own.model,
            own.precision.model_copy(update=dict.fromkeys(kernels, "auto")),
            self._strategy,
            self._compute,
            self._mesh,
            experts=trainables,
            block_wrapper=self._wrapper,
            weights=lambda expert: empty_weights(own.model, expert, trainables[expert]),
            twins=[twin for n, twin in self._denoisers.items() if config.start_alike(n, name)],
        )
        self._offload(p for p in denoiser.parameters() if hasattr(p, "placements"))
        # Fake parameters are never on the meta device, so `assemble` has left these in place.
        if config.block_wrapper.offload != "none":
            for expert in denoiser.prepared:
                slabs = Slabs(self._compute.device)
                blocks = own.model.blocks(denoiser.get_submodule(expert))
                for layer in (layer for block in blocks for layer in frozen_linears(block)):
                    if not self._tracker.is_on_host(layer.weight):  # or a twin has lent it
                        layer.weight = nn.Parameter(slabs.empty_like(layer.weight), False)
        return denoiser

    def _step_engine(self, name: str) -> StepEngine:
        """Return a role's StepEngine, stepped once so that its optimizer has all of its state."""
        config, denoiser = self._config.role(name), self._denoisers[name]
        experts = nn.ModuleDict({e: denoiser.get_submodule(e) for e in denoiser.trained})
        step_engine = self._strategy.step_engine(
            experts, config.optim.build, self._mesh, config.micro_batches
        )
        parameters = [shard.tensor for shard in step_engine.updated]
        for parameter in parameters:
            parameter.grad = torch.empty_like(parameter)
        step_engine.optimizer.step()
        step_engine.optimizer.zero_grad()
        state = [
            local(value)
            for own in step_engine.optimizer.state.values()
            for value in own.values()
            if isinstance(value, Tensor)
        ]
        size, count = bytes_of(state), sum(local(p).numel() for p in parameters)
        self._state[name] = 8 if hasattr(step_engine.optimizer, "decoded_state") else size / count
        averages = [local(p).clone() for p in parameters if name == STUDENT and config.ema.decay]
        vars(step_engine)["averages"] = averages  # to keep them alive
        self._offload([*state, *averages], pinned=False)

        unseen = _unseen_state(config, list(experts.values()), size)
        self._unseen += unseen or Bytes()
        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(
                partial(self._gradient_arrives, is_taken=unseen is not None)
            )
        return step_engine

    def _gradient_arrives(self, parameter: Tensor, is_taken: bool) -> None:
        if is_taken:
            parameter.grad = None
        elif parameter.grad is not None:
            self._offload([parameter.grad])

    def _offload(self, tensors: Iterable[Tensor], pinned: bool = True) -> None:
        if getattr(self._strategy, "cpu_offload", False):
            self._tracker.move_to_host(tensors, pinned)

    def _update(self, role: str, batches: list[Batch], share: float = 1) -> list[float]:
        """Update a role, and return a share of one clip's FLOPs: useful, and checkpointed by kind.

        Two micro-batches stand for all.
        """
        config, step_engine, run = self._config, self._step_engines[role], batches[:2]
        for denoiser in self._denoisers.values():
            denoiser.forwards = denoiser.backwards = 0
        losses = []
        for batch in run:
            with step_engine.micro_batch(last=batch is run[-1]):
                loss, terms = compute_loss(config.method, role, self._denoisers, config.task, batch)
                step_engine.backward(loss)
            losses.append(terms)
            del loss
        if any(shard.tensor.grad is not None for shard in step_engine.updated):
            optim = config.role(role).optim
            step_engine.clip_gradients(losses, Limits(optim.max_grad_value, optim.max_grad_norm))
            step_engine.step(step_engine.optimizer.step)
            step_engine.zero_grad()
        counts = []
        for name, each in self._denoisers.items():
            useful = role_flops(config.role(name), run[0], each.forwards, each.backwards)
            whole, attention = forward_flops(config.role(name).model, run[0])
            counts.append(
                [useful, each.backwards * (whole - attention), each.backwards * attention]
            )
        return [sum(column) * share / len(run) for column in zip(*counts, strict=True)]


@contextmanager
def _first_rank(config: Config) -> Iterator[tuple[Strategy, Mesh]]:
    """Yield the strategy and the mesh for a dry run of rank 0.

    FSDP itself runs. DDP and DeepSpeed cannot, so `_unseen_state` stands in for them.
    """
    if not isinstance(strategy := config.strategy, FullySharded):
        yield _AsDeepSpeed() if isinstance(strategy, DeepSpeed) else SingleDevice(), Mesh()
        return
    if dist.is_initialized():
        raise UserError("plan makes ranks of its own: run it in one process, without a launcher")
    from torch.testing._internal.distributed.fake_pg import FakeStore

    size = config.trainer.devices * config.trainer.num_nodes
    hook = sys.excepthook  # which it wraps
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    try:
        mesh = Mesh(config.mesh_shape, _Echo(dist.group.WORLD))
        mesh.for_fsdp(torch.device("cpu"))  # from real tensors
        yield strategy, mesh
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook


def _unseen_state(config: Config, models: list[nn.Module], optimizer_bytes: int) -> Bytes | None:
    """Return what DDP or DeepSpeed holds of a role that trains, less what one device would.

    Both take each gradient into buffers of their own as it arrives. Other strategies give None.
    """
    strategy, ranks = config.strategy, config.mesh_shape.data
    parameters = [parameter for model in models for parameter in model.parameters()]
    trained = bytes_of(parameter for parameter in parameters if parameter.requires_grad)
    if not isinstance(strategy, DeepSpeed):
        return Bytes(trained) if isinstance(strategy, DataParallel) else None
    stepped = (2 * trained + optimizer_bytes) // ranks  # a copy of the weights, and the gradients
    found = Bytes(stepped) if strategy.offload == "none" else Bytes(0, stepped)
    found += Bytes(4 * strategy.bucket_size - optimizer_bytes)
    if strategy.stage == 2:
        return found
    blocks = (block for model in models for block in config.model.blocks(model))
    gathered = max(bytes_of(block.parameters()) for block in blocks) + 4 * strategy.bucket_size
    share = bytes_of(parameters) // ranks
    found += Bytes(0, share) if strategy.offload == "all" else Bytes(share)
    return found + Bytes(gathered - bytes_of(parameters))


class _AsDeepSpeed(SingleDevice):
    holds_bf16 = DeepSpeed.holds_bf16


class _Echo(World):
    """A world in which every rank sends what this one does."""

    def all_gather(self, value: T) -> list[T]:
        return [value] * self.size
