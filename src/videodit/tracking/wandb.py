"""Weights & Biases."""

import os
import shlex
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from videodit.core.errors import UserError
from videodit.core.imports import require
from videodit.core.storage import write_text
from videodit.tracking.logger import Dashboard, Logger, Video

# W&B drops rows whose own step goes backwards, as it does after a resume, so ours is a metric.
_STEP = "trainer/global_step"


class Wandb(Logger):
    project: str
    name: str | None
    entity: str | None
    mode: Literal["online", "offline", "disabled"] | None

    def open(
        self, run_dir: Path, config: Mapping[str, Any], resumed_at: int, run_id: str | None
    ) -> Dashboard:
        mode: Any = self.mode or os.environ.get("WANDB_MODE", "online")
        if mode == "disabled":
            return Dashboard()
        require("wandb", extra="wandb", needed_for="logger=wandb")
        import wandb

        id_file = run_dir / "wandb-id"
        if not id_file.exists():
            write_text(id_file, run_id or uuid.uuid4().hex[:12])
        try:
            run = wandb.init(
                project=self.project,
                entity=self.entity,
                name=self.name or run_dir.name,
                id=id_file.read_text().strip(),
                resume="allow" if mode == "online" else None,
                mode=mode,
                dir=run_dir,
                config=dict(config),
                allow_val_change=True,
                settings=wandb.Settings(silent=True, console="off"),
            )
        except wandb.Error as error:
            raise UserError(
                f"W&B did not start ({error}): run `wandb login`, or use logger.mode=offline"
            ) from None
        return _Run(run)


class _Run(Dashboard):
    def __init__(self, run: Any) -> None:
        self._run, self.run_id = run, run.id
        run.define_metric("*", step_metric=_STEP)
        folder = shlex.quote(str(Path(run.dir).parent))
        self.location = f"wandb sync {folder}" if run.offline else run.url

    def log_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._run.log({_STEP: step, **metrics})

    def log_video(self, step: int, video: Video) -> None:
        import wandb

        media = wandb.Video(str(video.mp4), caption=video.caption, format="mp4")
        self.log_metrics(step, {video.name: media})

    def close(self, succeeded: bool) -> None:
        self._run.finish(exit_code=0 if succeeded else 1)
