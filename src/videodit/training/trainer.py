"""Lightning's Trainer, set up to do nothing but drive the loop and the callbacks."""

import logging
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor

from videodit.cluster.world import World
from videodit.training.datamodule import VideoData
from videodit.training.module import VideoModule

# Advice that does not apply to this loop, or that the user cannot act on.
_IRRELEVANT_WARNINGS = [
    r".*does not have many workers",  # a small dataset is kept encoded, and needs none
    r"GPU available but not used",  # only when the user asked for the CPU
    r".*isinstance\(treespec, LeafSpec\)",  # Lightning's own use of a deprecated torch class
    r"The `srun` command is available",
]


def fit(module: VideoModule, data: VideoData, callbacks: list[Callback]) -> None:
    launch = module.launch
    # Lightning answers Ctrl-C by ignoring any further one and exiting with status 1.
    on_interrupt = signal.getsignal(signal.SIGINT)
    with _quiet_lightning():
        trainer = Trainer(
            accelerator=launch.compute.device.type,
            strategy=_OwnRank(launch.compute.device, launch.world),
            devices=[launch.compute.device.index] if launch.compute.device.index else 1,
            precision="32-true",  # the denoiser opens its own autocast, in validation too
            max_epochs=1,  # the loader yields exactly the steps that are left
            callbacks=callbacks,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
            default_root_dir=launch.folder.path,
            plugins=[LightningEnvironment()],  # or inside a Slurm job it would expect srun's ranks
        )
        # Its SIGTERM handler runs a collective, which deadlocks unless all ranks are at one point.
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        try:
            trainer.fit(module, datamodule=data)
        except SystemExit as stop:
            if not isinstance(stop.__context__, KeyboardInterrupt):
                raise
            signal.signal(signal.SIGINT, on_interrupt)
            raise KeyboardInterrupt from None


class _OwnRank(SingleDeviceStrategy):
    """Tells callbacks the truth about ranks, and leaves tensors where the Plan has put them."""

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
        return self._world.is_first

    def setup(self, trainer: Trainer) -> None:
        self.setup_optimizers(trainer)

    def teardown(self) -> None:
        pass

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._world.share(None)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self._world.share(obj if self.global_rank == src else None)[src]

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self.world_size == 1:
            return tensor
        return torch.stack(self._world.share(tensor.detach().cpu())).to(tensor.device)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self.world_size == 1 or not isinstance(tensor, Tensor):
            return tensor
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
        method = {"avg": "mean", "max": "amax", "min": "amin"}.get(name, name)
        return getattr(self.all_gather(tensor), method)(dim=0)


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
