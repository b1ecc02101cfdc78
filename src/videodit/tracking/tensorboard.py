"""TensorBoard event files in the run folder."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from videodit.core.imports import require
from videodit.media.write import encode_gif
from videodit.tracking.logger import Dashboard, Logger, Video


class TensorBoard(Logger):
    def open(
        self, run_dir: Path, config: Mapping[str, Any], resumed_at: int, run_id: str | None
    ) -> Dashboard:
        require("tensorboard", extra="tensorboard", needed_for="logger=tensorboard")
        return _Events(run_dir / "tensorboard", resumed_at)


class _Events(Dashboard):
    def __init__(self, folder: Path, resumed_at: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # purge_step hides the steps that a killed run logged after its last checkpoint.
        purge_step = resumed_at + 1 if resumed_at else 0
        self._writer: Any = SummaryWriter(str(folder), purge_step=purge_step, flush_secs=10)
        self.location = f"tensorboard --logdir {shlex.quote(str(folder))}"

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        for key, value in metrics.items():
            self._writer.add_scalar(key, value, step)

    def log_video(self, step: int, video: Video) -> None:
        """As an animated GIF, the only video that TensorBoard plays; `add_video` needs moviepy."""
        from tensorboard.compat.proto.summary_pb2 import Summary

        height, width = video.pixels.shape[1:3]
        gif = encode_gif(video.pixels, video.fps)
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif)
        summary = Summary(value=[Summary.Value(tag=video.name, image=image)])
        self._writer.file_writer.add_summary(summary, step)

    def close(self, succeeded: bool) -> None:
        self._writer.close()
