"""Building a method's roles for a launch, and what a checkpoint holds of one that trains."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn

from videodit.assembly import assemble, outline
from videodit.core.pieces import Piece, Stored, as_stored, fill, join, overlay
from videodit.methods.method import STUDENT
from videodit.models.adapters import initial_factors
from videodit.models.denoiser import Denoiser
from videodit.optim.rate import set_rate
from videodit.parallel.average import Average
from videodit.parallel.holdings import Holding, owned_pieces, pieces_of
from videodit.parallel.learner import Limits, Update
from videodit.parallel.optimizer_state import load_state, state_pieces
from videodit.quant import Dense
from videodit.quant.damping import damp
from videodit.runs.checkpoints import Checkpoint
from videodit.runs.weights import base_weights, recognised
from videodit.training.launch import Launch


def build_role(
    launch: Launch, name: str, built: Mapping[str, Denoiser], base_digests: dict[str, str]
) -> Denoiser:
    """It adds to `base_digests`, or checks those that a checkpoint has put there."""
    config, own = launch.config, launch.config.role(name)
    tunings = config.tunings(name)
    trained = [expert for expert, tuning in tunings.items() if tuning]
    return assemble(
        own.model,
        own.precision,
        config.strategy,
        launch.compute,
        launch.mesh,
        experts=tunings,
        execution=config.execution,
        weights=partial(_weights, launch, name, trained, base_digests),
        twins=[twin for other, twin in built.items() if config.start_alike(other, name)],
    )


def _weights(
    launch: Launch, role: str, trained: list[str], digests: dict[str, str], expert: str
) -> Iterable[Stored]:
    config, start = launch.config.role(role), launch.start
    checkpoint, lora = start.checkpoint, config.tuning.lora if expert in trained else None
    if expert in trained and checkpoint and not lora:
        return checkpoint.read(f"{role}/{expert}")
    base = base_weights(config, start.weights if role == STUDENT else start.roles.get(role), expert)
    if role != STUDENT and (lora or expert not in trained):
        base = recognised(base, digests, f"{role}/{expert}")
    if not lora:
        return base
    base = recognised(base, digests, expert) if role == STUDENT else base
    if checkpoint:
        return overlay(base, checkpoint.read(f"{role}/{expert}"))
    model, _ = outline(config.model, Dense(), expert, config.tuning)
    return chain(base, as_stored(initial_factors(lora, config.model, model, expert, config.seed)))


class Trainee:
    """A role that trains: its optimizer, and the student's average."""

    def __init__(self, launch: Launch, name: str, denoiser: Denoiser) -> None:
        self._launch, self._name, self._denoiser = launch, name, denoiser
        self._config = config = launch.config.role(name)
        plan = config.strategy
        experts = {expert: denoiser.get_submodule(expert) for expert in denoiser.trained}
        self.learner = plan.learner(
            nn.ModuleDict(experts), config.optim.build, launch.mesh, config.micro_batches
        )
        denoiser.run = self.learner.run
        self._trained: dict[str, list[Holding]] = {expert: [] for expert in experts}
        self._frozen: dict[str, list[Holding]] = {expert: [] for expert in experts}
        for expert, model in experts.items():
            for holding in plan.holdings(model, launch.mesh):
                trains = holding.regions[0][0].name in denoiser.trained[expert]
                (self._trained if trains else self._frozen)[expert].append(holding)
        averages = name == STUDENT and config.ema.decay
        self._average = Average(self._trained, config.ema.decay) if averages else None
        if launch.start.checkpoint:
            self._restore(launch.start.checkpoint)

    def rate(self, step: int) -> float:
        config = self._config
        return config.optim.rate(step, config.trainer.max_steps, config.global_batch_size)

    def update(
        self, number: int, losses: Iterator[Tensor], count: int, step: Callable[[], Any]
    ) -> Update:
        """Step `number`. An expert that took no part has no gradient, so no optimizer moves it."""
        config, optim = self._config, self._config.optim
        self._denoiser.used.clear()
        loss = self.learner.accumulate(losses, count)
        set_rate(self.learner.optimizer, self.rate(number))
        peak = optim.peak_rate(config.global_batch_size)
        damping = config.precision.damping_rate(number / config.trainer.max_steps, peak)
        damping *= self._name == STUDENT and any(
            p.enabled for p in self._denoiser.prepared.values()
        )

        def step_and_damp() -> None:
            step()
            if damping:  # in here, so that DeepSpeed passes it on from its own copy
                self._damp(damping)

        limits = Limits(optim.max_grad_value, optim.max_grad_norm)
        update = self.learner.update(loss, limits, step_and_damp)
        if self._average is not None and update.is_finite:
            self._average.update(self._denoiser.used)
        return update

    @contextmanager
    def served_weights(self) -> Iterator[None]:
        """Give it the weights that validation and the export use."""
        if self._average is None:
            yield
            return
        with self._average.swapped_in():
            self.learner.weights_changed()
            yield
        self.learner.weights_changed()

    def served_pieces(self, expert: str) -> list[Piece]:
        """All but an adapter's base."""
        trained = owned_pieces(self._trained[expert])
        if self._average is not None:
            trained = self._average.pieces(expert, only_owned=True)
        return trained + self._saved_frozen(expert)

    def checkpoint_parts(self) -> dict[str, Iterable[Piece]]:
        config, is_first = self._config, self._launch.world.is_first
        parts: dict[str, Iterable[Piece]] = {}
        for expert, trained in self._trained.items():
            part = f"{self._name}/{expert}"
            parts[part] = owned_pieces(trained) + self._saved_frozen(expert)
            if is_first:
                state = self._denoiser.prepared[expert].state_dict().items()
                parts[f"{part}.recipe"] = [Piece.whole(*named) for named in state]
            if self._average is not None:
                parts[f"{part}.ema"] = self._average.pieces(expert, only_owned=True)
        if config.checkpoint.optimizer:
            optimizer, updated = self.learner.optimizer, self.learner.updated
            parts[f"{self._name}/optimizer"] = state_pieces(optimizer, updated, is_first)
        return parts

    def _saved_frozen(self, expert: str) -> list[Piece]:
        return [] if self._config.tuning.lora else owned_pieces(self._frozen[expert])

    def _restore(self, checkpoint: Checkpoint) -> None:
        """Everything of `checkpoint_parts` but the weights, which `build_role` has loaded."""
        stored = checkpoint.read(f"{self._name}/optimizer")
        load_state(self.learner.optimizer, self.learner.updated, stored)
        for expert in self._trained:
            part = f"{self._name}/{expert}"
            state = dict(join(checkpoint.read(f"{part}.recipe")))
            self._denoiser.prepared[expert].load_state_dict(state)
            if self._average is not None:
                fill(self._average.pieces(expert, only_owned=False), checkpoint.read(f"{part}.ema"))

    def _damp(self, rate: float) -> None:
        experts = self._denoiser.prepared.items()
        names = {
            f"{e}.{layer}.weight" for e, prepared in experts for layer in prepared.nvfp4_layers
        }
        moved = (holding for holding in self.learner.updated if holding.tensor.grad is not None)
        pieces = [piece for piece in pieces_of(moved) if piece.region.name in names]
        splits = self._config.strategy.splits_weights(self._launch.mesh.shape)
        damp(pieces, rate, self._launch.world.share if splits else None)
