"""From a config to its ranks: this process alone, one of a launcher's, or several started here."""

from collections.abc import Sequence
from functools import partial

import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger

from videodit.cluster.placement import Launcher, Placement
from videodit.cluster.processes import run_ranks
from videodit.cluster.world import World
from videodit.config.specs import Config
from videodit.core import signals
from videodit.core.console import counted, silenced
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.core.streams import harmless_output
from videodit.parallel.strategy import DistributedStrategy
from videodit.training.additions import UserHooks
from videodit.training.run import TrainResult, run

PRELOAD = [__name__, "torch.distributed.fsdp", "videodit.models.preload"]


def train(
    config: Config,
    callbacks: Callback | Sequence[Callback] | None = None,
    logger: Logger | Sequence[Logger] | None = None,
) -> TrainResult:
    """Start the run that `config` describes, or resume it. A finished run takes no step.

    `callbacks` and `logger` are Lightning's objects, used beside those in the config. Ranks that
    this call starts each get a copy of them.
    """
    strategy, trainer = config.strategy, config.trainer
    additions = UserHooks.of(callbacks, logger)
    with harmless_output(), signals.catching(signals.REQUEUEING):
        if not isinstance(strategy, DistributedStrategy):
            if (launcher := Launcher.detect()) and launcher.tasks > 1:
                raise UserError(
                    f"{launcher.name} started {launcher.tasks} ranks, and strategy=single would "
                    "train alone on each: use strategy=fsdp or strategy=ddp"
                )
            return run(config, _compute(config, 0), World(), additions)
        placement = Placement.detect(trainer.devices, trainer.num_nodes)
        if placement.local_rank is not None:
            return _join_and_run(config, strategy, additions, placement)
        _check_gpus(config, strategy)
        work = partial(_run_with_copies, config, strategy, additions.dumps())
        return run_ranks(placement, work, PRELOAD)


def _run_with_copies(
    config: Config, strategy: DistributedStrategy, additions: bytes, placement: Placement
) -> TrainResult:
    return _join_and_run(config, strategy, UserHooks.loads(additions), placement)


def _join_and_run(
    config: Config, strategy: DistributedStrategy, additions: UserHooks, placement: Placement
) -> TrainResult:
    compute = _compute(config, placement.local_rank or 0)
    world = World.join(placement, compute.device, strategy.backend_on(compute.device))
    with silenced(not world.is_rank_zero):
        return run(config, compute, world, additions)


def _compute(config: Config, local_rank: int) -> Compute:
    return Compute.resolve(config.trainer.accelerator, config.precision.compute_dtype, local_rank)


def _check_gpus(config: Config, strategy: DistributedStrategy) -> None:
    gpus = 0 if config.trainer.accelerator == "cpu" else torch.cuda.device_count()
    if 0 < gpus < config.trainer.devices and strategy.backend != "gloo":
        raise UserError(
            f"trainer.devices={config.trainer.devices}, and this node has {counted(gpus, 'GPU')}: "
            f"use at most {gpus}, or trainer.accelerator=cpu"
        )
