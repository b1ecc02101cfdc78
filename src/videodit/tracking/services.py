"""What Lightning's logger interface leaves to each service: videos, links, ids and finishing."""

import shlex
from pathlib import Path
from signal import Signals
from typing import Any

from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger

from videodit.core import signals
from videodit.media.write import encode_gif
from videodit.tracking.logger import Video


def log_video(logger: Logger, step: int, video: Video) -> None:
    """Send a video to a logger, if it is one that can show it."""
    if isinstance(logger, WandbLogger):
        import wandb

        # Not its `log_video`, which would make a gallery of one.
        media = wandb.Video(str(video.mp4), caption=video.caption, format="mp4")
        logger.log_metrics({video.name: media}, step)
    elif isinstance(logger, TensorBoardLogger):
        from tensorboard.compat.proto.summary_pb2 import Summary

        # A GIF is the only video that TensorBoard plays, and `add_video` would need moviepy.
        height, width = video.pixels.shape[1:3]
        gif = encode_gif(video.pixels, video.fps)
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif)
        summary = Summary(value=[Summary.Value(tag=video.name, image=image)])
        writer: Any = logger.experiment
        writer._get_file_writer().add_summary(summary, step)


def location(logger: Logger) -> str | None:
    """Return what to open or run to see a logger's curves."""
    if isinstance(logger, WandbLogger):
        run = logger.experiment
        return f"wandb sync {shlex.quote(str(Path(run.dir).parent))}" if run.offline else run.url
    if isinstance(logger, TensorBoardLogger):
        return f"tensorboard --logdir {shlex.quote(logger.log_dir)}"
    return logger.log_dir


def run_id(logger: Logger) -> str | None:
    """Return the service's name for the run, which checkpoints keep."""
    return logger.version if isinstance(logger, WandbLogger) else None


def finish(logger: Logger, succeeded: bool) -> None:
    """End a W&B run. Lightning leaves it open, and the next job of a sweep would write into it."""
    if isinstance(logger, WandbLogger):
        if not succeeded and signals.received() - {Signals.SIGINT}:
            logger.experiment.mark_preempting()  # or each requeue would show as a failure
        logger.experiment.finish(exit_code=0 if succeeded else 1)
