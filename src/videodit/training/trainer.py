"""Lightning's Trainer, set up to do nothing but drive the loop and the callbacks."""

import logging
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from videodit.training.datamodule import VideoData
from videodit.training.module import VideoModule

# Advice that does not apply to this loop, or that the user cannot act on.
_IRRELEVANT_WARNINGS = [
    r".*does not have many workers",  # a small dataset is kept encoded, and needs none
    r"GPU available but not used",  # only when the user asked for the CPU
    r".*isinstance\(treespec, LeafSpec\)",  # Lightning's own use of a deprecated torch class
]


def fit(module: VideoModule, data: VideoData, callbacks: list[Callback]) -> None:
    # Lightning answers Ctrl-C by ignoring any further one and exiting with status 1.
    on_interrupt = signal.getsignal(signal.SIGINT)
    with _quiet_lightning():
        trainer = Trainer(
            accelerator=module.launch.compute.device.type,
            devices=1,
            precision="32-true",  # the denoiser opens its own autocast, in validation too
            max_epochs=1,  # the loader yields exactly the steps that are left
            callbacks=callbacks,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
            default_root_dir=module.launch.folder.path,
            plugins=[LightningEnvironment()],  # or inside a Slurm job it would expect srun's ranks
        )
        try:
            trainer.fit(module, datamodule=data)
        except SIGTERMException:
            raise SystemExit(128 + signal.SIGTERM) from None  # Lightning's own status is 0
        except SystemExit as stop:
            if not isinstance(stop.__context__, KeyboardInterrupt):
                raise
            signal.signal(signal.SIGINT, on_interrupt)
            raise KeyboardInterrupt from None


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    loggers = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            for message in _IRRELEVANT_WARNINGS:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
