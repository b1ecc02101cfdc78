"""What Lightning's logger interface leaves to each service: videos, links, ids and finishing."""

import shlex
from pathlib import Path
from signal import Signals
from tempfile import TemporaryDirectory
from typing import Any

from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger

from videodit.core import signals
from videodit.media.write import encode_gif, write_mp4
from videodit.tracking.logger import Video

_WANDB_PRIVATE = {
    "console": "off",
    "x_disable_meta": True,
    "disable_git": True,
    "disable_code": True,
}
"""The settings that stop W&B recording the command line, output, paths and the user's name."""


def keep_private(logger: Logger) -> None:
    """Keep a logger that has not started from collecting more than it is given."""
    if isinstance(logger, WandbLogger):
        import wandb

        # Lightning keeps the arguments of `wandb.init` here. What the user has set there wins.
        given = logger._wandb_init.get("settings") or {}
        if isinstance(given, wandb.Settings):
            given = {key: getattr(given, key) for key in given.model_fields_set}
        logger._wandb_init["settings"] = wandb.Settings(**_WANDB_PRIVATE | given)


def log_video(logger: Logger, step: int, video: Video) -> None:
    """Send a video to a logger, if it is one that can show it."""
    if isinstance(logger, WandbLogger):
        import wandb

        with TemporaryDirectory() as scratch:  # W&B copies the file when it is logged
            write_mp4(mp4 := Path(scratch, "video.mp4"), video.pixels, video.fps, sound=video.sound)
            # Not its `log_video`, which would make a gallery of one.
            media = wandb.Video(str(mp4), caption=video.caption, format="mp4")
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
