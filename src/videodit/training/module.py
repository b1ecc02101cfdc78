"""The LightningModule. One `training_step` is one optimizer step."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.optim import Optimizer

from videodit.assembly import assemble
from videodit.config.identity import training_keys
from videodit.config.specs import Config
from videodit.core.batch import Batch
from videodit.core.device import Compute
from videodit.core.errors import RunError
from videodit.methods.method import STUDENT
from videodit.models.denoiser import Denoiser
from videodit.models.family import Weights
from videodit.quant import Dense
from videodit.training.checkpoints import Checkpoint
from videodit.training.journal import Journal
from videodit.training.record import Record
from videodit.training.run_folder import RunFolder
from videodit.training.schedule import rate_factor


@dataclass(frozen=True)
class Launch:
    """What one start of a run has to work with. Callbacks find it at `pl_module.launch`."""

    config: Config
    compute: Compute
    folder: RunFolder
    journal: Journal
    samples: int
    data_fingerprint: list[str]
    checkpoint: Checkpoint | None


class VideoModule(LightningModule):
    def __init__(self, launch: Launch) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.launch, self.config, self.plan = launch, launch.config, launch.config.strategy
        self.denoisers: Any = nn.ModuleDict()
        self.trained = [name for name, role in self.config.method.roles().items() if role.trains]
        self.role_optimizers: dict[str, Optimizer] = {}

        # Our own counter: Lightning's global_step counts every optimizer, and restarts at 0.
        self.step = 0
        self.dense_steps = self.config.precision.dense_steps(self.config.trainer.max_steps)
        if launch.checkpoint:
            self.step = launch.checkpoint.record.step
            # Raising max_steps moves a fractional start, but must not undo one that has passed.
            if self.step > launch.checkpoint.record.dense_steps:
                self.dense_steps = launch.checkpoint.record.dense_steps

    @property
    def student(self) -> Denoiser:
        return self.denoisers[STUDENT]

    def due(self, every: int) -> bool:
        """Whether something done at this interval is due after the current step."""
        return every > 0 and (self.step % every == 0 or self.step == self.config.trainer.max_steps)

    def configure_model(self) -> None:
        if self.denoisers:
            return
        config, checkpoint = self.config, self.launch.checkpoint
        for name, role in config.method.roles().items():
            self.denoisers[name] = denoiser = assemble(
                config.model,
                config.precision if role.quantized else Dense(),
                self.plan,
                self.launch.compute,
                recompute_blocks=config.trainer.activation_checkpointing == "full",
                weights=partial(self._weights, name),
            ).requires_grad_(role.trains)
            if checkpoint and role.trains:
                for expert, prepared in denoiser.prepared.items():
                    prepared.load_state_dict(dict(checkpoint.read(f"{name}/{expert}.recipe")))

    def configure_optimizers(self) -> list[Optimizer]:
        optim, checkpoint = self.config.optim, self.launch.checkpoint
        for role in self.trained:
            denoiser = self.denoisers[role]
            self.role_optimizers[role] = optimizer = torch.optim.AdamW(
                denoiser.parameters(),
                optim.lr,
                optim.betas,
                optim.eps,
                optim.weight_decay,
                fused=True,
            )
            if checkpoint:
                self.plan.load_optimizer(denoiser, optimizer, checkpoint.read(f"{role}/optimizer"))
        return list(self.role_optimizers.values())

    def training_step(self, batches: list[Batch]) -> dict[str, Any]:
        """The callbacks receive the result, the step's metrics, as `outputs`."""
        step, optim = self.step + 1, self.config.optim
        rate = optim.lr * rate_factor(
            step, self.config.trainer.max_steps, optim.warmup_steps, optim.decay_fraction
        )
        metrics = {"train/lr": rate}
        with self.student.quantizing(step > self.dense_steps):
            for role in self.config.method.updates(step):
                prefix = "train/" if role == STUDENT else f"train/{role}/"
                metrics |= {prefix + k: v for k, v in self._update(role, batches, rate).items()}
        self.step = step
        return metrics

    def _update(self, role: str, batches: list[Batch], rate: float) -> dict[str, float]:
        config, denoiser = self.config, self.denoisers[role]
        losses = (config.method.loss(role, self.denoisers, config.task, b) for b in batches)
        loss = self.plan.accumulate(losses, len(batches))
        norm, largest = self.plan.clip(denoiser, config.optim.max_grad_norm)
        values = torch.stack([loss, norm, largest]).tolist()  # the step's one wait for the device
        if not all(map(math.isfinite, values)):
            raise RunError(
                f"step {self.step + 1} has loss {values[0]:g} and gradient norm {values[1]:g}, so "
                "it was not applied and the run has stopped: try a lower optim.lr"
            )
        # Lightning's wrappers, so that callbacks get their optimizer hooks. A lone one comes bare.
        wrappers: Any = self.optimizers()
        optimizer = wrappers[self.trained.index(role)] if len(self.trained) > 1 else wrappers
        for group in optimizer.param_groups:
            group["lr"] = rate
        self.plan.step(optimizer)
        return dict(zip(("loss", "grad_norm", "max_abs_grad"), values, strict=True))

    def record(self) -> Record:
        return Record(
            step=self.step,
            dense_steps=self.dense_steps,
            config=self.config.model_dump(mode="json"),
            training_keys=training_keys(self.config),
            data_fingerprint=self.launch.data_fingerprint,
        )

    def checkpoint_parts(self) -> dict[str, Weights]:
        """Everything that training changes. A frozen role is rebuilt from the config."""
        parts: dict[str, Weights] = {}
        for role, optimizer in self.role_optimizers.items():
            denoiser = self.denoisers[role]
            for expert, prepared in denoiser.prepared.items():
                parts[f"{role}/{expert}"] = self.plan.gather(denoiser.get_submodule(expert))
                parts[f"{role}/{expert}.recipe"] = prepared.state_dict().items()
            parts[f"{role}/optimizer"] = self.plan.gather_optimizer(denoiser, optimizer)
        return parts

    def _weights(self, role: str, expert: str) -> Weights:
        if self.launch.checkpoint and role in self.trained:
            return self.launch.checkpoint.read(f"{role}/{expert}")
        return self.config.model.initial_weights(expert, self.config.seed)
