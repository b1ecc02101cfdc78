"""Lightning's callback hooks, narrowed to what videodit's callbacks need."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from videodit.core.batch import Batch
from videodit.training.module import VideoModule


class RunCallback(Callback):
    def before_training(self, module: VideoModule) -> None:
        """`module.step` is 0, or the step that the run resumes from."""

    def after_step(
        self, module: VideoModule, metrics: dict[str, Any], batches: list[Batch]
    ) -> None:
        """`module.step` is the step just taken."""

    def after_training(self, module: VideoModule) -> None:
        """Not called after an error or an interrupt."""

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.before_training(pl_module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.after_step(pl_module, outputs, batch)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.after_training(pl_module)
