"""The LightningModule. One `training_step` is one optimizer step."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.optim import Optimizer

from videodit.assembly import assemble
from videodit.config.identity import training_keys
from videodit.core.batch import Batch
from videodit.core.console import warn
from videodit.core.errors import RunError
from videodit.core.pieces import Piece, Stored, as_stored, fill, join
from videodit.core.seeding import derive_seed
from videodit.methods.method import STUDENT
from videodit.models.denoiser import Denoiser
from videodit.parallel.average import Average
from videodit.parallel.holdings import Holding, owned_pieces, pieces_of
from videodit.parallel.learner import Learner, Update
from videodit.quant import Dense
from videodit.quant.damping import damp
from videodit.runs.record import Record
from videodit.training.launch import Launch
from videodit.training.schedule import rate_factor


class VideoModule(LightningModule):
    def __init__(self, launch: Launch) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.launch, self.config, self.plan = launch, launch.config, launch.config.strategy
        self.denoisers: Any = nn.ModuleDict()
        self.learners: dict[str, Learner] = {}
        self.average: Average | None = None
        self._holdings: dict[str, dict[str, list[Holding]]] = {}

        # Our own counter: Lightning's global_step counts every optimizer, and restarts at 0.
        self.step, self.bad_steps = launch.start.step, 0
        self.dense_steps = self.config.precision.dense_steps(self.config.trainer.max_steps)
        if checkpoint := launch.start.checkpoint:
            self.bad_steps = checkpoint.record.bad_steps
            # Raising max_steps moves a fractional start, but must not undo one that has passed.
            if self.step > checkpoint.record.dense_steps:
                self.dense_steps = checkpoint.record.dense_steps

    @property
    def student(self) -> Denoiser:
        return self.denoisers[STUDENT]

    def due(self, every: int) -> bool:
        """Whether something done at this interval is due after the current step."""
        return every > 0 and (self.step % every == 0 or self.step == self.config.trainer.max_steps)

    def configure_model(self) -> None:
        if self.denoisers:
            return
        config, launch = self.config, self.launch
        for name, role in config.method.roles().items():
            self.denoisers[name] = denoiser = assemble(
                config.model,
                config.precision if role.quantized else Dense(),
                self.plan,
                launch.compute,
                launch.mesh,
                trains=role.trains,
                recompute_blocks=config.trainer.activation_checkpointing == "full",
                weights=partial(self._weights, name, role.trains),
            )
            if role.trains:
                self.learners[name] = learner = self.plan.learner(
                    denoiser, self._optimizer, launch.mesh, config.micro_batches
                )
                denoiser.run = learner.run
                self._holdings[name] = {
                    expert: self.plan.holdings(model, launch.mesh)
                    for expert, model in denoiser.named_children()
                }
        if config.ema.decay:
            self.average = Average(self._holdings[STUDENT], config.ema.decay)
        self._restore()

    def configure_optimizers(self) -> list[Optimizer]:
        return [learner.optimizer for learner in self.learners.values()]

    def training_step(self, batches: list[Batch]) -> dict[str, Any]:
        """The callbacks receive the result, the step's metrics, as `outputs`."""
        step, optim = self.step + 1, self.config.optim
        rate = optim.lr * rate_factor(
            step, self.config.trainer.max_steps, optim.warmup_steps, optim.decay_fraction
        )
        # For what cannot draw from a slot, such as stochastic rounding: it repeats on a resume.
        torch.manual_seed(derive_seed(self.config.seed, "step", step, self.launch.world.rank))
        with self.student.quantizing(step > self.dense_steps), self._calibrating(step):
            roles = self.config.method.updates(step)
            updates = {role: self._update(role, batches, rate) for role in roles}
        metrics: dict[str, Any] = {"train/lr": rate}
        for role, update in updates.items():
            prefix = "train/" if role == STUDENT else f"train/{role}/"
            values = update._asdict() if update.is_finite else {"skipped": 1}
            metrics |= {prefix + key: value for key, value in values.items()}
        self._count_bad_step(step, [u for u in updates.values() if not u.is_finite])
        self.step = step
        return metrics

    @contextmanager
    def served_weights(self) -> Iterator[None]:
        """Give the student the weights that validation and the export use."""
        if self.average is None:
            yield
            return
        with self.average.swapped_in():
            self.learners[STUDENT].weights_changed()
            yield
        self.learners[STUDENT].weights_changed()

    def served_pieces(self, expert: str) -> list[Piece]:
        if self.average is not None:
            return self.average.pieces(expert, only_owned=True)
        return owned_pieces(self._holdings[STUDENT][expert])

    def record(self) -> Record:
        launch = self.launch
        return Record(
            step=self.step,
            dense_steps=self.dense_steps,
            config=self.config.model_dump(mode="json"),
            training_keys=training_keys(self.config),
            data_fingerprint=launch.data_fingerprint,
            models=launch.models,
            quantized_layers={name: list(layers) for name, layers in self.student.prepared.items()},
            ranks=launch.world.size,
            batch_was_default=bool(launch.start.global_batch_size)
            or self.config.data.global_batch_size is None,
            bad_steps=self.bad_steps,
            scores=launch.journal.numbers_at(self.step),
            origin=launch.start.origin,
            dashboard_id=launch.journal.dashboard.run_id,
        )

    def checkpoint_parts(self) -> dict[str, Iterable[Piece]]:
        """This rank's share of what training changes. A frozen role is built anew."""
        parts: dict[str, Iterable[Piece]] = {}
        for role, learner in self.learners.items():
            for expert, prepared in self.denoisers[role].prepared.items():
                parts[f"{role}/{expert}"] = owned_pieces(self._holdings[role][expert])
                if self.launch.world.is_first:
                    state = prepared.state_dict().items()
                    parts[f"{role}/{expert}.recipe"] = [Piece.whole(*named) for named in state]
                if role == STUDENT and self.average is not None:
                    parts[f"{role}/{expert}.ema"] = self.served_pieces(expert)
            if self.config.checkpoint.optimizer:
                parts[f"{role}/optimizer"] = learner.state()
        return parts

    @contextmanager
    def _calibrating(self, step: int) -> Iterator[None]:
        """Static activation scales are the largest that any rank met in a window of steps."""
        window = self.config.precision.calibration(self.config.trainer.max_steps)
        due = bool(window) and step >= window.start
        pending = [p for p in self.student.prepared.values() if due and not p.calibrated]
        with ExitStack() as stack:
            for prepared in pending:
                stack.enter_context(
                    prepared.observing(
                        lambda own: torch.stack(self.launch.world.share(own)).amax(0)
                    )
                )
            yield
        for prepared in pending if step >= window.stop - 1 else ():
            prepared.freeze_scales()

    def _restore(self) -> None:
        """Everything of `checkpoint_parts` but the weights, which `assemble` has loaded."""
        if (checkpoint := self.launch.start.checkpoint) is None:
            return
        for role, learner in self.learners.items():
            learner.load_state(checkpoint.read(f"{role}/optimizer"))
            for expert, prepared in self.denoisers[role].prepared.items():
                prepared.load_state_dict(dict(join(checkpoint.read(f"{role}/{expert}.recipe"))))
                if role == STUDENT and self.average is not None:
                    targets = self.average.pieces(expert, only_owned=False)
                    fill(targets, checkpoint.read(f"{role}/{expert}.ema"))

    def _weights(self, role: str, trains: bool, expert: str) -> Iterable[Stored]:
        start = self.launch.start
        if trains and start.checkpoint:
            return start.checkpoint.read(f"{role}/{expert}")
        if role == STUDENT and start.weights:
            return start.weights.read(expert)
        return as_stored(self.config.model.initial_weights(expert, self.config.seed))

    def _optimizer(self, groups: list[dict[str, Any]]) -> Optimizer:
        optim = self.config.optim
        return torch.optim.AdamW(
            groups, optim.lr, optim.betas, optim.eps, optim.weight_decay, fused=True
        )

    def _update(self, role: str, batches: list[Batch], rate: float) -> Update:
        config, learner = self.config, self.learners[role]
        losses = (config.method.loss(role, self.denoisers, config.task, b) for b in batches)
        loss = learner.accumulate(losses, len(batches))
        for group in learner.optimizer.param_groups:
            group["lr"] = rate
        # Lightning's wrappers, so that callbacks get their optimizer hooks. A lone one comes bare.
        wrappers: Any = self.optimizers()
        wrapper = wrappers[list(self.learners).index(role)] if len(self.learners) > 1 else wrappers

        def step() -> None:
            wrapper.step()
            self._damp(role)  # in here, so that DeepSpeed passes it on from its own copy

        update = learner.update(loss, config.optim.max_grad_norm, step)
        if role == STUDENT and self.average is not None and update.is_finite:
            self.average.update()
        return update

    def _damp(self, role: str) -> None:
        progress = (self.step + 1) / self.config.trainer.max_steps
        rate = self.config.precision.damping_rate(progress, self.config.optim.lr)
        if rate and self.step >= self.dense_steps:
            experts = self.denoisers[role].prepared.items()
            names = {
                f"{e}.{layer}.weight" for e, prepared in experts for layer in prepared.nvfp4_layers
            }
            moved = (h for h in self.learners[role].updated if h.tensor.grad is not None)
            pieces = [piece for piece in pieces_of(moved) if piece.region.name in names]
            damp(pieces, rate, self.launch.world.share)

    def _count_bad_step(self, step: int, bad: list[Update]) -> None:
        def report() -> None:
            what = f"step {step} has loss {bad[0].loss:g} and gradient norm {bad[0].grad_norm:g}"
            if self.bad_steps > self.config.trainer.max_bad_steps:
                raise RunError(
                    f"{what}, which makes {self.bad_steps} in a row that were not finite and not "
                    "applied, so the run has stopped: try a lower optim.lr"
                )
            warn(f"{what}, and is skipped")

        self.bad_steps = self.bad_steps + 1 if bad else 0
        if bad:
            self.launch.world.on_first(report)
