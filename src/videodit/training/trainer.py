"""The Lightning Trainer that each rank of `videodit.train` runs."""

import logging
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from videodit.cluster.world import World
from videodit.core.errors import UserError
from videodit.training.callbacks.logging import Diagnostics, IdleExperts, Metrics, Profiler, RunPage
from videodit.training.checkpointing import Checkpointing
from videodit.training.context import RunContext
from videodit.training.datamodule import VideoDataModule
from videodit.training.loop import install_loops
from videodit.training.module import VideoModule

# Advice that does not apply to this loop, or that the user cannot act on.
_IRRELEVANT_WARNINGS = [
    r".*does not have many workers",  # a small dataset is kept encoded, and needs none
    r"GPU available but not used",  # only when the user asked for the CPU
    r".*isinstance\(treespec, LeafSpec\)",  # Lightning's own use of a deprecated torch class
    r"The `srun` command is available",
    r"It is recommended to use `self.log\('val/",  # every rank has the same scores already
    r"The number of training batches .* is smaller than the logging interval",  # the last is logged
    r"Found \d+ module\(s\) in eval mode",  # the denoiser sets the mode for each pass
    r"Using ModelCheckpoint with manual optimization",  # saving after the step is what we want
]


def fit(module: VideoModule, data: VideoDataModule, callbacks: list[Callback]) -> None:
    """Train to the end of the run, with the built-in callbacks before the given ones."""
    context, config, device = module.context, module.config, module.context.compute.device
    metrics, checkpointing = Metrics(data.stream), Checkpointing(module, data.loss_is_held_out)
    built_in = [metrics, checkpointing, Profiler(), Diagnostics(), IdleExperts(), RunPage(data)]
    # Lightning answers Ctrl-C by ignoring any further one and exiting with status 1.
    on_interrupt = signal.getsignal(signal.SIGINT)
    rank_zero_only.rank = context.world.rank  # type: ignore[attr-defined]
    with _quiet_lightning(), without_irrelevant_warnings():
        trainer = Trainer(
            accelerator=device.type,
            strategy=_OwnRank(device, context.world),
            devices=[device.index] if device.index else 1,
            precision="32-true",  # the denoiser opens its own autocast, in validation too
            callbacks=[*built_in, *callbacks],
            logger=_loggers(context),
            log_every_n_steps=config.log.every,
            val_check_interval=config.validation.every or None,
            check_val_every_n_epoch=None if config.validation.every else 1,
            limit_val_batches=1.0 if config.validation.every else 0,
            num_sanity_val_steps=0 if module.step else 1,
            use_distributed_sampler=False,  # the stream gives each rank its own slots
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=any(isinstance(each, ProgressBar) for each in callbacks),
            enable_autolog_hparams=False,  # the journal has sent the config
            default_root_dir=context.folder.path,
            plugins=[LightningEnvironment()],  # or inside a Slurm job it would expect srun's ranks
        )
        install_loops(trainer, module, metrics, checkpointing)
        try:
            trainer.fit(module, datamodule=data)
        except SystemExit as stop:
            if not isinstance(stop.__context__, KeyboardInterrupt):
                raise
            signal.signal(signal.SIGINT, on_interrupt)
            raise KeyboardInterrupt from None
        finally:
            checkpointing.close()


def _loggers(context: RunContext) -> list[Logger]:
    """Return the user's loggers, so that `trainer.logger` is theirs, and then the journal."""
    count = context.world.on_rank_zero(lambda: len(context.logger.loggers))
    return [*(context.logger.loggers or [DummyLogger() for _ in range(count)]), context.logger]


class _OwnRank(SingleDeviceStrategy):
    """Tells callbacks the truth about ranks, and leaves tensors where our Strategy has put them."""

    def __init__(self, device: torch.device, world: World) -> None:
        super().__init__(device)
        self._world = world
        self.global_rank, self.local_rank, self.world_size = (
            world.rank,
            world.local_rank,
            world.size,
        )

    @property
    def is_global_zero(self) -> bool:
        return self._world.is_rank_zero

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1  # which `self.log(..., sync_dist=True)` asks

    def setup(self, trainer: Trainer) -> None:
        self.setup_optimizers(trainer)

    def teardown(self) -> None:
        pass

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._world.all_gather(None)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self._world.all_gather(obj if self.global_rank == src else None)[src]

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self.world_size == 1:
            return tensor
        return torch.stack(self._world.all_gather(tensor.detach().cpu())).to(tensor.device)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        count = sum(self._world.all_gather(bool(decision)))
        return count == self.world_size if all else count > 0

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self.world_size > 1:
            raise UserError("trainer.save_checkpoint would hold one rank: use checkpoint.every")
        super().save_checkpoint(*args, **kwargs)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self.world_size == 1 or not isinstance(tensor, Tensor):
            return tensor
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
        method = {"avg": "mean", "max": "amax", "min": "amin"}.get(name, name)
        values = self.all_gather(tensor)
        if method == "mean" and not values.is_floating_point():  # such as `self.log`'s batch sizes
            values = values.double()
        return getattr(values, method)(dim=0)


@contextmanager
def without_irrelevant_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        for message in _IRRELEVANT_WARNINGS:
            warnings.filterwarnings("ignore", message)
        yield


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Hide Lightning's tips and banners, but not what a verbose callback has to say."""
    wanted = {"pytorch": "WARNING", "fabric": "WARNING", "pytorch.callbacks": "INFO"}
    loggers = [logging.getLogger(f"lightning.{name}") for name in wanted]
    levels = [logger.level for logger in loggers]
    for logger, name in zip(loggers, wanted.values(), strict=True):
        logger.setLevel(name)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
