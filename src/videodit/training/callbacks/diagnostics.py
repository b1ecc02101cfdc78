"""Logging what quantization does to each layer."""

from typing import Any

import torch

from videodit.core.batch import Batch
from videodit.execution.compilation import eagerly
from videodit.methods.method import STUDENT
from videodit.quant.diagnostics import statistics, watching
from videodit.training.callbacks.base import RunCallback
from videodit.training.module import VideoModule


class Diagnostics(RunCallback):
    """From one more forward pass, so the step itself is neither slowed nor changed."""

    def after_step(
        self, module: VideoModule, metrics: dict[str, Any], batches: list[Batch]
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
        total = sum(module.launch.world.share(torch.stack(list(sums.values())).cpu()))
        found = statistics(dict(zip(sums, torch.as_tensor(total), strict=True)))
        module.launch.journal.log(module.step, {f"quant/{key}": v for key, v in found.items()})
