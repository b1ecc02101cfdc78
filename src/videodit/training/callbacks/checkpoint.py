"""Saving checkpoints."""

from typing import Any

from videodit.core.batch import Batch
from videodit.training.callbacks.base import RunCallback
from videodit.training.module import VideoModule


class Checkpointing(RunCallback):
    """Runs after the callbacks that log: a resume never logs a checkpoint's own step again."""

    def after_step(
        self, module: VideoModule, metrics: dict[str, Any], batches: list[Batch]
    ) -> None:
        settings, launch = module.config.checkpoint, module.launch
        if module.due(settings.every):
            launch.journal.flush_to_disk()
            launch.folder.checkpoints.save(
                module.record(), module.checkpoint_parts(), settings.keep
            )
