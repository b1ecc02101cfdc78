"""From a config to its ranks: this process alone, one of a launcher's, or several started here."""

from functools import partial

import torch

from videodit.cluster.placement import Launcher, Placement
from videodit.cluster.processes import run_ranks
from videodit.cluster.world import World
from videodit.config.specs import Config
from videodit.core import signals
from videodit.core.console import counted, silenced
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.parallel.plan import DistributedPlan
from videodit.training.run import TrainResult, run

PRELOAD = [__name__, "torch.distributed.fsdp", "videodit.models.preload"]


def train(config: Config) -> TrainResult:
    """Start the run that `config` describes, or resume it. A finished run takes no step."""
    plan, trainer = config.strategy, config.trainer
    with signals.catching(signals.REQUEUEING):
        if not isinstance(plan, DistributedPlan):
            if (launcher := Launcher.detect()) and launcher.tasks > 1:
                raise UserError(
                    f"{launcher.name} started {launcher.tasks} ranks, and strategy=single would "
                    "train alone on each: use strategy=fsdp or strategy=ddp"
                )
            return run(config, _compute(config, 0), World())
        placement = Placement.detect(trainer.devices, trainer.num_nodes)
        if placement.local_rank is not None:
            return _join_and_run(config, plan, placement)
        _check_gpus(config, plan)
        return run_ranks(placement, partial(_join_and_run, config, plan), PRELOAD)


def _join_and_run(config: Config, plan: DistributedPlan, placement: Placement) -> TrainResult:
    compute = _compute(config, placement.local_rank or 0)
    world = World.join(placement, compute.device, plan.backend_on(compute.device))
    with silenced(not world.is_first):
        return run(config, compute, world)


def _compute(config: Config, local_rank: int) -> Compute:
    return Compute.resolve(config.trainer.accelerator, config.precision.compute_dtype, local_rank)


def _check_gpus(config: Config, plan: DistributedPlan) -> None:
    gpus = 0 if config.trainer.accelerator == "cpu" else torch.cuda.device_count()
    if 0 < gpus < config.trainer.devices and plan.backend != "gloo":
        raise UserError(
            f"trainer.devices={config.trainer.devices}, and this node has {counted(gpus, 'GPU')}: "
            f"use at most {gpus}, or trainer.accelerator=cpu"
        )
