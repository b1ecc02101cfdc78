"""TensorBoard event files in the run folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from videodit.core.imports import require
from videodit.tracking.logger import Logger

if TYPE_CHECKING:
    from lightning.pytorch.loggers import TensorBoardLogger


class TensorBoard(Logger):
    """`logger=tensorboard`: Lightning's TensorBoardLogger, writing to `RUN/tensorboard`."""

    def open(
        self, run_dir: Path, config: Mapping[str, Any], resumed_at: int, run_id: str | None
    ) -> "TensorBoardLogger":
        require("tensorboard", extra="tensorboard", needed_for="logger=tensorboard")
        from lightning.pytorch.loggers import TensorBoardLogger

        return TensorBoardLogger(
            run_dir,
            name="",
            version="tensorboard",
            default_hp_metric=False,
            # This hides the steps that a killed run logged after its last checkpoint.
            purge_step=resumed_at + 1 if resumed_at else 0,
        )
