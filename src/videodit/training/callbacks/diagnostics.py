"""Checks on training: what quantization does to each layer, and whether every expert trains."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from videodit.core.console import warn
from videodit.methods.method import STUDENT
from videodit.models.blocks.compilation import eagerly
from videodit.quant.diagnostics import statistics, watching

_FEWEST_STEPS, _MOST_STEPS = 10, 100
"""An expert is reported as idle after the most, or at the end of a run that has the fewest."""


class IdleExperts(Callback):
    """Warns of an expert that should train, and that the method never calls."""

    def __init__(self) -> None:
        self._used: set[str] = set()
        self._steps = 0

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *args: Any) -> None:
        if "train/loss" in outputs:
            self._used |= module.student.used
            self._steps += 1
            if self._steps == _MOST_STEPS:
                self._check(module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if _FEWEST_STEPS <= self._steps < _MOST_STEPS:
            self._check(module)

    def _check(self, module: Any) -> None:
        for expert in sorted(module.student.trained.keys() - self._used):
            warn(
                f"the expert {module.config.model.expert_labels[expert]} has trained in none of "
                f"the last {self._steps} steps: a method of your own should take its expert from "
                "self.expert_and_sigma(denoiser, batch)"
            )


class Diagnostics(Callback):
    """Logs each layer's rounding error from one more forward pass, which changes no step."""

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batches: Any, batch_idx: int
    ) -> None:
        config = module.config
        if not module.due(config.log.quantization_every) or module.bad_steps:
            return
        with (
            torch.no_grad(),
            module.student.quantizing(True),
            watching(module.student) as sums,
            eagerly(),
        ):
            config.method.loss(STUDENT, module.denoisers, config.task, batches[0])
        total = sum(module.launch.world.all_gather(torch.stack(list(sums.values())).cpu()))
        found = statistics(dict(zip(sums, torch.as_tensor(total), strict=True)))
        module.launch.journal.log(module.step, {f"quant/{key}": v for key, v in found.items()})
