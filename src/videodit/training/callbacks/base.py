"""A Lightning callback with three plainer hooks."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from videodit.core.batch import Batch
from videodit.training.module import VideoModule


class RunCallback(Callback):
    """A Lightning `Callback` whose three extra hooks take the `VideoModule` alone."""

    def before_training(self, module: VideoModule) -> None:
        """Called before a launch's first step. `module.step` is 0, or the step it resumes from."""

    def after_step(
        self, module: VideoModule, metrics: dict[str, Any], batches: list[Batch]
    ) -> None:
        """Called when `module.step` has been taken, with its metrics and this rank's batches.

        Under `videodit.train` that is after the step's validation and checkpoint. A callback that
        has a `state_dict` is called before the checkpoint, so that the state includes the step.
        """

    def after_training(self, module: VideoModule) -> None:
        """Called when the run has finished, and not after an error or a signal."""

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.before_training(pl_module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if pl_module.context.under_own_trainer:  # otherwise `training/loop.py` calls it
            self.after_step(pl_module, step_metrics(outputs), batch)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.after_training(pl_module)


def step_metrics(outputs: dict[str, Any]) -> dict[str, Any]:
    """Return the numbers among the outputs of `training_step`."""
    return {key: value for key, value in outputs.items() if key != "loss"}
