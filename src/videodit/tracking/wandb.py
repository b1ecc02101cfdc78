"""Weights & Biases."""

import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from videodit.core.console import warn
from videodit.core.errors import UserError
from videodit.core.imports import require
from videodit.core.storage import write_text
from videodit.tracking.logger import Logger

if TYPE_CHECKING:
    from lightning.pytorch.loggers import WandbLogger

_UPLOAD_SECONDS = 30


class Wandb(Logger):
    """`logger=wandb`: Lightning's WandbLogger, which keeps its run id across launches."""

    project: str
    name: str | None
    entity: str | None
    mode: Literal["online", "offline", "disabled"] | None

    def open(
        self, run_dir: Path, config: Mapping[str, Any], resumed_at: int, run_id: str | None
    ) -> "WandbLogger | None":
        mode = self.mode or os.environ.get("WANDB_MODE", "online")
        if mode == "disabled":
            return None
        require("wandb", extra="wandb", needed_for="logger=wandb")
        import wandb
        from lightning.pytorch.loggers import WandbLogger

        from videodit.tracking.services import keep_private

        id_file = run_dir / "wandb-id"
        if not id_file.exists():
            write_text(id_file, run_id or uuid.uuid4().hex[:12])
        # W&B would wait for its uploads without end, and a job must requeue within its grace time.
        patience = _UPLOAD_SECONDS if "SLURM_JOB_ID" in os.environ else 0

        def start(mode: str) -> WandbLogger:
            logger = WandbLogger(
                project=self.project,
                entity=self.entity,
                name=self.name or run_dir.name,
                id=id_file.read_text().strip(),
                resume="allow" if mode == "online" else None,
                mode=mode,
                save_dir=run_dir,
                settings=wandb.Settings(silent=True, finish_timeout=patience),
            )
            keep_private(logger)
            _ = logger.experiment  # which starts the run
            return logger

        try:
            return start(mode)
        except wandb.Error as error:
            if not (resumed_at and mode == "online"):
                raise UserError(
                    f"W&B did not start ({error}): run `wandb login`, or use logger.mode=offline"
                ) from None
            warn(f"W&B did not start ({error}), so this launch logs offline: `wandb sync` it later")
            return start("offline")
