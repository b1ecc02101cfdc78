"""`videodit quantize` as a job of its own: starting or joining its ranks, and requeueing it."""

from collections.abc import Sequence
from functools import partial

import torch

from videodit.cluster.placement import Launcher, Placement, fill_counts
from videodit.cluster.preemption import conclude
from videodit.cluster.processes import run_ranks
from videodit.cluster.world import World
from videodit.core import signals
from videodit.core.console import counted, silenced
from videodit.core.device import Accelerator, Compute
from videodit.core.errors import UserError
from videodit.files.store import Store
from videodit.inference.model import ServedModel
from videodit.lora.adapter import AdapterFile
from videodit.ptq.quantize import QuantizeResult, quantize
from videodit.ptq.settings import QuantizeOptions
from videodit.runs.saved import SavedModel


def launch(model: ServedModel, out: Store, options: QuantizeOptions) -> QuantizeResult:
    """Quantize on the ranks that torchrun or srun has started, or else on `options.devices`."""
    gpus = torch.cuda.device_count() if model.accelerator == "cuda" else 0
    asked = None if options.devices == "auto" else options.devices
    if (launcher := Launcher.detect()) and launcher.starts_ranks:
        if "devices" in options.model_fields_set and asked:
            raise UserError(f"{launcher.name} has started the ranks: remove --devices")
        asked = None
    elif 0 < gpus < (asked or 0):
        raise UserError(f"--devices={asked}, and there is {counted(gpus, 'GPU')}: use {gpus}")
    placement = Placement.detect(*fill_counts(asked, None, gpus))
    if not options.check:
        model.unload()
    options = options.model_copy(update={"offload": options.offload or model.offloads})
    work = partial(_as_rank, model.saved, model.adapters, model.accelerator, out, options)
    with signals.catching(signals.REQUEUEING):
        if placement.local_rank is not None or placement.world_size == 1:
            return work(placement)
        return run_ranks(placement, work, [__name__, "videodit.models.preload"])


def _as_rank(
    saved: SavedModel,
    adapters: Sequence[AdapterFile],
    accelerator: Accelerator,
    out: Store,
    options: QuantizeOptions,
    placement: Placement,
) -> QuantizeResult:
    dtype = saved.config.precision.compute_dtype
    compute = Compute.resolve(accelerator, dtype, placement.local_rank or 0)
    world = World.join(placement, compute.device, "gloo") if placement.world_size > 1 else World()
    with silenced(True):  # whoever opened the model has seen its warnings
        model = ServedModel(saved, compute, adapters)
    with silenced(not world.is_rank_zero):
        try:
            return quantize(model, out, options, world)
        except signals.Stopped as stop:  # every finished part is on disk already
            raise conclude(stop.cause, saved.config.slurm.requeue, world) from None
