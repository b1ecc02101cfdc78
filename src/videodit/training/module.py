"""The LightningModule. One `training_step` is one optimizer step."""

from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.optim import Optimizer
from torch.profiler import record_function

from videodit.config.identity import training_keys
from videodit.core.batch import Batch
from videodit.core.console import warn
from videodit.core.errors import RunError
from videodit.core.pieces import Piece
from videodit.core.seeding import derive_seed
from videodit.lora.packed_base import packed_layers
from videodit.methods.method import STUDENT
from videodit.models.denoiser import Denoiser
from videodit.parallel.learner import Update
from videodit.runs.record import Record
from videodit.training.calibration import calibrating
from videodit.training.launch import Launch
from videodit.training.roles import Trainee, build_role


class VideoModule(LightningModule):
    def __init__(self, launch: Launch) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.launch, self.config, self.plan = launch, launch.config, launch.config.strategy
        self.denoisers: Any = nn.ModuleDict()
        self.trainees: dict[str, Trainee] = {}
        self._base_digests: dict[str, str] = {}

        # Our own counter: Lightning's global_step counts every optimizer, and restarts at 0.
        self.step, self.bad_steps = launch.start.step, 0
        self.dense_steps = self.config.precision.dense_steps(self.config.trainer.max_steps)
        if checkpoint := launch.start.checkpoint:
            self.bad_steps = checkpoint.record.bad_steps
            self._base_digests |= checkpoint.record.base_digests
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
        for name, role in self.config.method.roles().items():
            self.denoisers[name] = build_role(self.launch, name, self.denoisers, self._base_digests)
            if role.trains:
                self.trainees[name] = Trainee(self.launch, name, self.denoisers[name])

    def configure_optimizers(self) -> list[Optimizer]:
        return [trainee.learner.optimizer for trainee in self.trainees.values()]

    def training_step(self, batches: list[Batch]) -> dict[str, Any]:
        """The callbacks receive the result, the step's metrics, as `outputs`."""
        step, config = self.step + 1, self.config
        for denoiser in self.denoisers.values():
            denoiser.forwards = denoiser.backwards = 0
        # For what cannot draw from a slot, such as dropout: it repeats on a resume. Ranks that
        # split the weights hold copies of the same activations, and must drop the same ones.
        stream = self.launch.world.rank // self.launch.mesh.tensor.size
        torch.manual_seed(derive_seed(config.seed, "step", step, stream))
        window = config.precision.calibration(config.trainer.max_steps)
        with (
            self.student.quantizing(step > self.dense_steps),
            calibrating(self.student, self.launch.world, step, window),
        ):
            updates = {role: self._update(role, batches) for role in config.method.updates(step)}
        self._count_bad_step(step, [u for u in updates.values() if not u.is_finite])
        self.step = step
        return self._metrics(updates)

    def record(self) -> Record:
        launch = self.launch
        return Record(
            step=self.step,
            dense_steps=self.dense_steps,
            config=self.config.model_dump(mode="json"),
            training_keys=training_keys(self.config),
            data_fingerprint=launch.data_fingerprint,
            models=launch.models,
            quantized_layers={name: list(self.student.prepared[name]) for name in launch.models},
            rounded_layers={
                name: packed_layers(self.student.get_submodule(name)) for name in launch.models
            },
            ranks=launch.world.size,
            batch_was_default=bool(launch.start.global_batch_size)
            or self.config.data.global_batch_size is None,
            bad_steps=self.bad_steps,
            scores=launch.journal.numbers_at(self.step),
            origin=launch.start.origin,
            dashboard_id=launch.journal.dashboard.run_id,
            base=launch.start.base,
            base_digests=self._base_digests,
        )

    def checkpoint_parts(self) -> dict[str, Iterable[Piece]]:
        """This rank's share of what training changes. A frozen role is built anew."""
        shares = (trainee.checkpoint_parts() for trainee in self.trainees.values())
        return {name: part for share in shares for name, part in share.items()}

    def _update(self, role: str, batches: list[Batch]) -> Update:
        config = self.config
        losses = (config.method.loss(role, self.denoisers, config.task, b) for b in batches)
        # Lightning's wrappers, so that callbacks get their optimizer hooks. A lone one comes bare.
        wrappers: Any = self.optimizers()
        wrapper = wrappers[list(self.trainees).index(role)] if len(self.trainees) > 1 else wrappers
        with record_function(f"{role}/update"):
            return self.trainees[role].update(self.step + 1, losses, len(batches), wrapper.step)

    def _metrics(self, updates: dict[str, Update]) -> dict[str, Any]:
        metrics: dict[str, Any] = {"train/lr": self.trainees[STUDENT].rate(self.step)}
        for role, update in updates.items():
            prefix = "train/" if role == STUDENT else f"train/{role}/"
            values = update._asdict() if update.is_finite else {"skipped": 1}
            values |= {"lr": self.trainees[role].rate(self.step)}
            metrics |= {prefix + key: value for key, value in values.items()}
            if len(self.denoisers[role].trained) > 1 and update.is_finite:
                labels = (self.config.model.expert_labels[e] for e in self.denoisers[role].used)
                metrics |= {f"{prefix}loss/{label}": update.loss for label in labels}
        return metrics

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
