"""`trainer.activation_checkpointing=auto`: keeping what fits, and less if memory runs out."""

import functools
import gc
import math
import os
import pickle
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import nn

from videodit.assembly import rewrap
from videodit.cluster.preemption import requeue_alone
from videodit.cluster.world import World
from videodit.config.specs import Config
from videodit.core.console import warn
from videodit.core.errors import RunError, is_out_of_memory
from videodit.models.blocks.wrap import describe_level
from videodit.parallel import SingleDevice
from videodit.planning.estimate import Workload
from videodit.training.context import RunContext

_CEILING = ".checkpointing-level"
"""A file in the run folder with the highest level that is left after running out of memory."""
_PLAN = "from videodit.planning.estimate import print_level; print_level()"


def choose_level(context: RunContext) -> float | None:
    """Return the highest level of `BlockWrapper` that fits the device, if the mode is `auto`."""
    if context.config.trainer.activation_checkpointing != "auto":
        return None
    size = _free_bytes(context.config, context.compute.device, context.world)
    return context.world.on_rank_zero(lambda: _highest_level(context, size))


def _free_bytes(config: Config, device: torch.device, world: World) -> int:
    """Return the memory that every rank can count on. Ranks on one device share it."""
    if device.type != "cuda":  # others use the host too, and running out of it cannot be caught
        return psutil.virtual_memory().available // 2 // config.trainer.devices
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    card = str(torch.cuda.get_device_properties(device).uuid)
    found = world.all_gather((card, torch.cuda.mem_get_info(device)[0] + cached))
    ranks = Counter(card for card, _ in found)
    return min(free // ranks[card] for card, free in found)


def _highest_level(context: RunContext, size: int) -> float:
    config, store = context.config, context.folder.store
    workload = Workload.of_sources(config, context.sources)
    ceiling = min(config.block_wrapper.highest_level, float(store.read(_CEILING) or math.inf))
    if not ceiling or 8 * _generous_bytes(config, workload) < size:
        return ceiling
    # In a process of its own, since a plan makes a process group and this one may have its own.
    trainer = config.trainer.model_copy(update={"accelerator": context.compute.device.type})
    question = pickle.dumps((config.model_copy(update={"trainer": trainer}), workload, size))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", _PLAN]
    done = subprocess.run(
        command, input=question, capture_output=True, env=environment, check=False
    )
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        warn(f"the run could not be planned ({reason}), so activation checkpointing is full")
        return 0
    return min(ceiling, float(done.stdout.split()[-1]))


def _generous_bytes(config: Config, workload: Workload) -> int:
    """Return more than a run takes with no checkpointing, which spares a small one its plan."""
    total, tokens = 0, config.model.geometry().tokens(workload.shape) * config.data.batch_size
    for name in config.method.roles():
        family = config.role(name).model
        for model in map(family.build, family.experts()):
            linears = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
            total += 32 * tokens * sum(layer.in_features + layer.out_features for layer in linears)
            total += 24 * sum(parameter.numel() for parameter in model.parameters())
    return total


def stepping_down(training_step: Callable[..., Any]) -> Callable[..., Any]:
    """Have a step that runs out of GPU memory try again, keeping fewer activations.

    One rank cannot repeat a step alone. So with several, the next launch keeps fewer.
    """

    @functools.wraps(training_step)
    def step(module: Any, *arguments: Any, **options: Any) -> Any:
        while True:
            try:
                return training_step(module, *arguments, **options)
            except RuntimeError as error:
                in_torch = isinstance(error, torch.OutOfMemoryError)
                # During an update the activations are gone, so keeping fewer would not help.
                can_drop = module.checkpointing_level and not module.is_updating
                on_host = "DefaultCPUAllocator" in str(error)
                if on_host or not (can_drop and is_out_of_memory(error)):
                    raise
            _step_down(module, in_torch)  # not in the handler, whose traceback holds activations

    return step


def _step_down(module: Any, can_go_on: bool) -> None:
    config, level = module.config, math.ceil(module.checkpointing_level) - 1
    problem = f"step {module.step + 1} ran out of GPU memory"
    fix = "set trainer.activation_checkpointing=full"
    if not module.context.under_own_trainer:
        fix = f"the same command resumes with activation checkpointing at {describe_level(level)}"
        module.context.folder.store.write(_CEILING, b"%d" % level)
    if not (can_go_on and isinstance(config.strategy, SingleDevice)) or module.updates:
        if not module.context.under_own_trainer and requeue_alone(config.slurm.requeue):
            fix = f"the job is requeued, with activation checkpointing at {describe_level(level)}"
        raise RunError(f"{problem}: {fix}")
    warn(f"{problem}, so activation checkpointing steps down to {describe_level(level)}")
    module.checkpointing_level = level
    for denoiser in module.denoisers.values():
        rewrap(denoiser, config.block_wrapper.at_level(level))
    for role_state in module.role_states.values():
        role_state.step_engine.zero_grad()
    gc.collect()
    torch.cuda.empty_cache()
