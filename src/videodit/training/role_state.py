"""Each of a method's roles: its model and, if it trains, its optimizer, EMA and saved state."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from videodit.assembly import assemble
from videodit.core.chunks import Chunk, fill, join
from videodit.core.errors import UserError
from videodit.methods.method import STUDENT
from videodit.models.denoiser import Denoiser
from videodit.optim import EMA, set_lr
from videodit.parallel.local_shards import (
    LocalShard,
    chunks_of,
    load_state,
    owned_chunks,
    state_chunks,
)
from videodit.parallel.strategy import Limits, Update
from videodit.quant.calibration.tuning import BRANCH_SHARE
from videodit.quant.damping import damp
from videodit.quant.low_rank import is_branch
from videodit.runs.checkpoints import Checkpoint
from videodit.runs.start_weights import starting_weights
from videodit.training.context import RunContext


class RoleState:
    """The training state of one role: its StepEngine and optimizer, and the student's EMA."""

    def __init__(self, context: RunContext, name: str, denoiser: Denoiser) -> None:
        self._context, self._name, self._denoiser = context, name, denoiser
        self._config = config = context.config.role(name)
        strategy = config.strategy
        experts = {expert: denoiser.get_submodule(expert) for expert in denoiser.trained}
        self.step_engine = strategy.step_engine(
            nn.ModuleDict(experts), config.optim.build, context.mesh, config.micro_batches
        )
        self.limits = Limits(config.optim.max_grad_value, config.optim.max_grad_norm)
        self._trained: dict[str, list[LocalShard]] = {expert: [] for expert in experts}
        self._frozen: dict[str, list[LocalShard]] = {expert: [] for expert in experts}
        for expert, model in experts.items():
            for shard in strategy.local_shards(model, context.mesh):
                trains = shard.regions[0][0].name in denoiser.trained[expert]
                (self._trained if trains else self._frozen)[expert].append(shard)
        averages = name == STUDENT and config.ema.decay
        self._ema = EMA(self._trained, config.ema.decay) if averages else None
        self._best: dict[str, list[Chunk]] = {}
        """The host's copy of this rank's share of the served weights, as `keep_as_best` saw it."""
        self.folds: dict[str, dict[str, Tensor]] = {expert: {} for expert in experts}
        """How calibration changed each expert's channels, which its exports must go on saying."""
        if name == STUDENT and (calibrated := context.start.calibrated):
            self.folds = {expert: calibrated.folds(expert) for expert in experts}
        if context.start.checkpoint:
            self._restore(context.start.checkpoint)

    def set_lr(self, step: int) -> None:
        """Give the optimizer the learning rate of a step, counted from 1."""
        config = self._config
        lr = config.optim.lr_at(step, config.trainer.max_steps, config.global_batch_size)
        set_lr(self.step_engine.optimizer, lr)

    @property
    def lr(self) -> float:
        return float(self.step_engine.optimizer.param_groups[0]["lr"])

    def step(self, optimizer: Any, step: int) -> Update:
        """Apply the clipped gradients and update the EMA, unless they are not finite.

        An expert that took no part in the step has no gradient, so nothing moves it.
        """

        def step_and_damp() -> None:
            with self._at_relative_rates():
                optimizer.step()
            self._damp(step)  # in here, so that DeepSpeed passes it on from its own copy

        update = self.step_engine.step(step_and_damp)
        if self._ema is not None and update.is_finite:
            self._ema.update(self._denoiser.used, step)
        return update

    @contextmanager
    def served_weights(self) -> Iterator[None]:
        """Swap in the weights that validation and the export use: the EMA, if there is one."""
        if self._ema is None:
            yield
            return
        with self._ema.swapped_in():
            self.step_engine.weights_changed()
            yield
        self.step_engine.weights_changed()

    def served_chunks(self, expert: str) -> list[Chunk]:
        """Return this rank's share of the weights to export, without an adapter's base."""
        return self._best.get(expert, self._current(expert)) + self._saved_frozen(expert)

    def keep_as_best(self) -> None:
        """Have exports take the weights as they are served now, whatever later steps do."""
        self._best = {
            expert: [Chunk(r, values.to("cpu", copy=True)) for r, values in self._current(expert)]
            for expert in self._trained
        }

    def checkpoint_parts(self) -> dict[str, Iterable[Chunk]]:
        """Return this rank's share of the weights, the EMA and the optimizer's state."""
        config, is_rank_zero = self._config, self._context.world.is_rank_zero
        parts: dict[str, Iterable[Chunk]] = {}
        for expert, trained in self._trained.items():
            part = f"{self._name}/{expert}"
            parts[part] = owned_chunks(trained) + self._saved_frozen(expert)
            if is_rank_zero:
                state = self._denoiser.prepared[expert].state_dict().items()
                parts[f"{part}.recipe"] = [Chunk.whole(*named) for named in state]
                parts[f"{part}.folds"] = [Chunk.whole(*each) for each in self.folds[expert].items()]
            parts[f"{part}.best"] = self._best.get(expert, [])
            if self._ema is not None:
                parts[f"{part}.ema"] = self._ema.chunks(expert, only_owned=True)
        if config.checkpoint.optimizer:
            optimizer, updated = self.step_engine.optimizer, self.step_engine.updated
            parts[f"{self._name}/optimizer"] = state_chunks(optimizer, updated, is_rank_zero)
        return parts

    def state_dict(self) -> dict[str, Any]:
        """Return what Lightning's own checkpoints would lack: the EMA and the recipe's state."""
        state: dict[str, Any] = {}
        for expert in self._trained:
            state[f"{expert}.recipe"] = self._denoiser.prepared[expert].state_dict()
            if self._ema is not None:
                chunks = self._ema.chunks(expert, only_owned=False)
                state[f"{expert}.ema"] = {chunk.region.name: chunk.values for chunk in chunks}
            if self._best:
                state[f"{expert}.best"] = {r.name: values for r, values in self._best[expert]}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for expert in self._trained:
            self._denoiser.prepared[expert].load_state_dict(state[f"{expert}.recipe"])
            if self._ema is not None:
                if f"{expert}.ema" not in state:
                    raise UserError("the checkpoint has no EMA to go on with: remove ema.decay")
                for region, values in self._ema.chunks(expert, only_owned=False):
                    values.copy_(state[f"{expert}.ema"][region.name])
            if best := state.get(f"{expert}.best"):
                self._best[expert] = [
                    Chunk(r, best[r.name].cpu()) for r, _ in self._current(expert)
                ]

    def _current(self, expert: str) -> list[Chunk]:
        """Return this rank's share of the weights that train, or of their EMA."""
        if self._ema is None:
            return owned_chunks(self._trained[expert])
        return self._ema.chunks(expert, only_owned=True)

    def _saved_frozen(self, expert: str) -> list[Chunk]:
        return [] if self._config.trainable.lora else owned_chunks(self._frozen[expert])

    def _restore(self, checkpoint: Checkpoint) -> None:
        """Load all that `checkpoint_parts` saved but the weights, which `build_role` has loaded."""
        stored = checkpoint.read(f"{self._name}/optimizer")
        load_state(self.step_engine.optimizer, self.step_engine.updated, stored)
        if (
            checkpoint.record.held_out
            and self._config.validation.keep_best is True
            and self._name == STUDENT
        ):
            self.keep_as_best()
        for expert in self._trained:
            part = f"{self._name}/{expert}"
            state = dict(join(checkpoint.read(f"{part}.recipe")))
            self._denoiser.prepared[expert].load_state_dict(state)
            if self._ema is not None:
                fill(self._ema.chunks(expert, only_owned=False), checkpoint.read(f"{part}.ema"))
            if self._best:
                names, stored = (
                    {r.name for r, _ in self._best[expert]},
                    checkpoint.read(f"{part}.best"),
                )
                fill(self._best[expert], (chunk for chunk in stored if chunk.region.name in names))
            self.folds[expert] = dict(join(checkpoint.read(f"{part}.folds")))

    @contextmanager
    def _at_relative_rates(self) -> Iterator[None]:
        """With fixed codes, multiply each tensor's update inside the context by its RMS.

        Norms are near 1 and biases far smaller, so no one rate suits both. Scaling the update,
        and not the rate, works with any optimizer, and on DeepSpeed's flat buffers.
        """
        if not self._config.trainable.fixed_codes:
            yield
            return
        updated, share = self.step_engine.updated, list[tuple[str, float]]()
        if owned := [chunk for chunk in owned_chunks(updated) if chunk.region.size]:
            norms = torch._foreach_norm([chunk.values for chunk in owned])
            # Under CPU offload they lie on two devices. This is the only wait for the GPU.
            on_host = torch.stack([norm.to(norms[0].device) for norm in norms]).tolist()
            for (region, _), norm in zip(owned, on_host, strict=True):
                share.append((region.name, norm**2 / math.prod(region.shape)))
        mean_squares: dict[str, float] = defaultdict(float)
        for name, part in chain.from_iterable(self._context.world.all_gather(share)):
            mean_squares[name] += part

        before = [(chunk, chunk.values.clone()) for chunk in chunks_of(updated)]
        yield
        for (region, values), old in before:
            factor = BRANCH_SHARE if is_branch(region.name) else 1
            torch.lerp(old, values, factor * mean_squares[region.name] ** 0.5, out=values)

    def _damp(self, step: int) -> None:
        """Pull the student's quantized weights towards their grid, if the precision asks for it."""
        config = self._config
        peak_lr = config.optim.peak_lr(config.global_batch_size)
        rate = config.precision.damping_rate(step / config.trainer.max_steps, peak_lr)
        is_quantizing = any(prepared.enabled for prepared in self._denoiser.prepared.values())
        if not (rate and is_quantizing and self._name == STUDENT):
            return
        experts = self._denoiser.prepared.items()
        names = {f"{e}.{layer}.weight" for e, prepared in experts for layer in prepared.damped}
        moved = (shard for shard in self.step_engine.updated if shard.tensor.grad is not None)
        chunks = [chunk for chunk in chunks_of(moved) if chunk.region.name in names]
        splits = self._config.strategy.splits_weights(self._context.mesh.shape)
        fixed = {f"{e}.{n}.weight": s for e, own in experts for n, s in own.weight_scales.items()}
        fused = [[f"{e}.{n}.weight" for n in group] for e, own in experts for group in own.fused]
        damp(chunks, rate, self._context.world.all_gather if splits else None, fixed, fused)


def build_role(
    context: RunContext,
    name: str,
    built: Mapping[str, Denoiser],
    base_digests: dict[str, str],
    checkpointing_level: float | None,
) -> Denoiser:
    """Build and load a role's denoiser, which shares frozen weights with those already `built`.

    The digests of its frozen weights are added to `base_digests`, or checked against those that a
    checkpoint has put there.
    """
    config, role_config, start = context.config, context.config.role(name), context.start
    weights = partial(
        starting_weights,
        config,
        name,
        checkpoint=start.checkpoint,
        init_from=start.weights if name == STUDENT else start.roles.get(name),
        base_digests=base_digests,
    )
    experts = config.trainables(name)
    for expert, trainable in experts.items():
        if trainable and name == STUDENT:
            experts[expert] = replace(trainable, branch=start.branch_ranks(expert))
    is_beside = role_config.lora_rounding == "beside"
    calibrated = start.weights if is_beside else start.calibrated if name == STUDENT else None
    # A packed layer is not sharded, and does not calibrate static scales.
    packs = config.strategy.holds_whole_weights and not config.precision.has_static_scales
    return assemble(
        role_config.model,
        role_config.precision,
        config.strategy,
        context.compute,
        context.mesh,
        experts=experts,
        block_wrapper=config.block_wrapper.at_level(checkpointing_level),
        weights=weights,
        twins=[twin for other, twin in built.items() if config.start_alike(other, name)],
        packs=is_beside and packs,
        weight_scales=calibrated.weight_scales if calibrated else None,
    )
