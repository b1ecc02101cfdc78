"""A run's own assembly, step and sampler on fake tensors, for the memory that each takes."""

import gc
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor, nn

from videodit.assembly import assemble, outline
from videodit.config.flops import latent_frames, role_flops
from videodit.config.specs import Config
from videodit.core.batch import Batch, EncodedClip, to_model_range, to_pixels
from videodit.core.device import Compute, empty_on_host
from videodit.core.pieces import Stored, as_stored
from videodit.core.seeding import Slot
from videodit.core.shapes import ClipShape
from videodit.data.synthetic import SyntheticSource
from videodit.evaluation.pictures import compare
from videodit.execution.offload import frozen_linears
from videodit.inputs.noise import with_noise_conditions
from videodit.media.frames import View
from videodit.methods.method import STUDENT
from videodit.models.denoiser import Denoiser
from videodit.models.encoders import Encoders
from videodit.models.family import Family
from videodit.parallel import Plan
from videodit.parallel.holdings import local
from videodit.parallel.learner import Learner, Limits
from videodit.parallel.mesh import Mesh
from videodit.planning.ranks import first_rank, unseen_state
from videodit.planning.tally import Bytes, Tally
from videodit.quant import Dense, Recipe
from videodit.quant.kernels import select_kernel
from videodit.sampling.sampler import sample

_STEPS_LOOKED_AT = 100
"""For the one at which most roles update, and for how often each does."""


@dataclass(frozen=True)
class Rehearsal:
    """Without the encoders, or the clips from which a step's batches are made."""

    at_rest: Bytes
    """Weights, optimizer state and any average."""
    training: Bytes
    sampling: Bytes
    clip_bytes: int
    """Of one, encoded."""
    state_per_parameter: dict[str, float]
    """By role: the bytes of optimizer state that a checkpoint has."""
    flops: float
    """For one clip, in an average step."""


def rehearse(config: Config, compute: Compute, shape: ClipShape) -> Rehearsal:
    """`compute` is on the CPU, in the dtype of the run."""
    for choice in ("auto", "emulated"):  # they test themselves, which takes real tensors
        select_kernel(compute.device, choice)
    with first_rank(config) as (plan, mesh), Tally.faking() as tally:
        clip = _clip(config, compute, shape)
        return _Stage(config, compute, plan, mesh, tally).play(clip)


@cache
def codec_peak(family: Family, shape: ClipShape, decodes: bool, tiled: bool = False) -> int:
    """The bytes that its work on one clip takes, beyond its weights."""
    with Tally.faking() as tally:
        codec = family.outline_codec()
        weights, _ = tally.now.device, tally.take_peak()
        if decodes:
            latents = torch.empty(1, *family.geometry().latents.latent_shape(shape))
            to_pixels(codec.decode(latents, tiled))
        else:
            size = (shape.frames, shape.height, shape.width, 3)
            codec.encode(to_model_range(torch.empty(size, dtype=torch.uint8)))
        return tally.take_peak().device - weights


@cache
def scoring_peak(shape: ClipShape) -> int:
    """Of the host, for a sample and its target."""
    with Tally.faking() as tally:
        size = (2, shape.frames, shape.height, shape.width, 3)
        compare(*torch.empty(size, dtype=torch.uint8))
        return tally.take_peak().device


class _Stage:
    def __init__(
        self, config: Config, compute: Compute, plan: Plan, mesh: Mesh, tally: Tally
    ) -> None:
        self._config, self._compute, self._tally = config, compute, tally
        self._plan, self._mesh, self._unseen = plan, mesh, Bytes()
        self._denoisers: dict[str, Denoiser] = {}
        self._learners: dict[str, Learner] = {}
        self._state: dict[str, float] = {}

    def play(self, clip: EncodedClip) -> Rehearsal:
        config, tally = self._config, self._tally
        for name, role in config.method.roles().items():
            self._denoisers[name] = self._assembled(name)
            if role.trains:
                self._learners[name] = self._learner(name)
        gc.collect()
        at_rest, _ = tally.now, tally.take_peak()

        steps = [tuple(config.method.updates(n + 1)) for n in range(_STEPS_LOOKED_AT)]
        busiest = max(steps, key=len)
        slots = [Slot(0, steps.index(busiest) + 1, n) for n in range(config.data.batch_size)]
        negative = {k: x for k, x in clip.conditions.items() if k.endswith("text")}
        batches = [
            Batch.collate(slots, [clip] * len(slots), negative) for _ in range(config.micro_batches)
        ]
        shares = Counter(role for roles in steps for role in roles)
        flops = sum(self._update(role, batches) * shares[role] / len(steps) for role in busiest)
        del batches
        training = tally.take_peak()

        if config.validation.every:
            sample(self._denoisers[STUDENT], clip.latents, clip.conditions, [1.0, 0.0])
        size = sum(x.nbytes for x in (clip.latents | clip.conditions).values())
        more = self._unseen + Bytes(-size)
        sampling = tally.take_peak() + more
        return Rehearsal(at_rest + more, training + more, sampling, size, self._state, flops)

    def _assembled(self, name: str) -> Denoiser:
        config, own = self._config, self._config.role(name)
        denoiser = assemble(
            own.model,
            _portable(own.precision),
            self._plan,
            self._compute,
            self._mesh,
            experts=config.tunings(name),
            execution=replace(config.execution, compile=False),
            weights=partial(self._weights, name),
            twins=[twin for n, twin in self._denoisers.items() if config.start_alike(n, name)],
        )
        self._offload(p for p in denoiser.parameters() if hasattr(p, "placements"))
        # Fake parameters are never on the meta device, so `assemble` has left these in place.
        for expert in denoiser.prepared if config.execution.offload != "none" else ():
            for block in own.model.blocks(denoiser.get_submodule(expert)):
                self._tally.move_to_host(layer.weight for layer in frozen_linears(block))
        return denoiser

    def _weights(self, name: str, expert: str) -> Iterator[Stored]:
        own = self._config.role(name)
        model, _ = outline(own.model, Dense(), expert, self._config.tunings(name)[expert])
        tensors = model.state_dict().items()
        return as_stored((key, empty_on_host(x, self._compute.device)) for key, x in tensors)

    def _learner(self, name: str) -> Learner:
        """After a step, so that its optimizer has all of its state."""
        config, denoiser = self._config.role(name), self._denoisers[name]
        experts = nn.ModuleDict({e: denoiser.get_submodule(e) for e in denoiser.trained})
        learner = self._plan.learner(experts, config.optim.build, self._mesh, config.micro_batches)
        parameters = [holding.tensor for holding in learner.updated]
        for parameter in parameters:
            parameter.grad = torch.empty_like(parameter)
        learner.optimizer.step()
        learner.optimizer.zero_grad()
        state = [
            local(value)
            for own in learner.optimizer.state.values()
            for value in own.values()
            if isinstance(value, Tensor)
        ]
        size, count = sum(x.nbytes for x in state), sum(local(p).numel() for p in parameters)
        self._state[name] = 8 if hasattr(learner.optimizer, "decoded_state") else size / count
        averages = [local(p).clone() for p in parameters if name == STUDENT and config.ema.decay]
        vars(learner)["averages"] = averages  # to keep them alive
        self._offload([*state, *averages])

        unseen = unseen_state(config, list(experts.values()), size)
        self._unseen += unseen or Bytes()
        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(
                partial(self._gradient_arrives, is_taken=unseen is not None)
            )
        return learner

    def _gradient_arrives(self, parameter: Tensor, is_taken: bool) -> None:
        if is_taken:
            parameter.grad = None
        elif parameter.grad is not None:
            self._offload([parameter.grad])

    def _offload(self, tensors: "Iterator[Tensor] | list[Tensor]") -> None:
        if getattr(self._plan, "cpu_offload", False):
            self._tally.move_to_host(tensors)

    def _update(self, role: str, batches: list[Batch]) -> float:
        """The result is its FLOPs for one clip. From the second on, micro-batches are all alike."""
        config, learner, run = self._config, self._learners[role], batches[:2]
        for denoiser in self._denoisers.values():
            denoiser.forwards = denoiser.backwards = 0
        losses = (config.method.loss(role, self._denoisers, config.task, batch) for batch in run)
        optim = config.role(role).optim
        limits = Limits(optim.max_grad_value, optim.max_grad_norm)
        loss = learner.accumulate(losses, len(run))
        if any(holding.tensor.grad is not None for holding in learner.updated):
            learner.update(loss, limits, learner.optimizer.step)
        shape, frames = run[0].shape, latent_frames(run[0])
        return sum(
            role_flops(config.role(name), shape, frames, each.forwards, each.backwards) / len(run)
            for name, each in self._denoisers.items()
        )


def _clip(config: Config, compute: Compute, shape: ClipShape) -> EncodedClip:
    """Of noise, with the conditions that the task would give it."""
    (source,) = SyntheticSource(1, shape, config.model.geometry().latents).samples()
    clip = source.read(View())
    assert isinstance(clip, EncodedClip)
    clip = with_noise_conditions(clip, config, compute, Slot(0, 0, 0))
    return Encoders(config.model, compute).ready(clip)


def _portable(recipe: Recipe) -> Recipe:
    """A kernel that the run insists on may not run on the machine that plans it."""
    kernels = (key for key in type(recipe).model_fields if key.endswith("kernel"))
    return recipe.model_copy(update=dict.fromkeys(kernels, "auto"))
