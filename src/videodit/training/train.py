"""`videodit.train`: starting the ranks, and what each does in one launch of a run."""

import gc
import pickle
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from textwrap import shorten
from typing import Any, TypeVar

import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger

from videodit.cluster.placement import Launcher, Placement
from videodit.cluster.preemption import conclude
from videodit.cluster.processes import run_ranks
from videodit.cluster.world import World
from videodit.config.own_code import edited
from videodit.config.specs import Config
from videodit.core import signals
from videodit.core.console import console, counted, format_duration, silenced, warn
from videodit.core.device import Compute
from videodit.core.errors import EXPECTED, UserError, first_line
from videodit.core.spec import flatten
from videodit.core.streams import harmless_output
from videodit.core.waiting import UPLOAD_SECONDS, Abandoned, waiting_for
from videodit.data.open import places_in_an_epoch
from videodit.export.dense import keep_base
from videodit.parallel.mesh import Mesh
from videodit.parallel.strategy import DistributedStrategy
from videodit.runs.folder import METRICS, RunFolder, latest_values, parse_rows
from videodit.runs.history import show
from videodit.runs.inputs import keep_list
from videodit.runs.resume import (
    StartPoint,
    checked_start,
    kept_batch_size,
    saved_record,
)
from videodit.runs.settings import (
    as_override,
    kept_settings,
    note_nearest_run,
    run_dir,
    with_data,
    with_settings,
)
from videodit.tracking import hyperparameters
from videodit.training.banner import print_banner, print_summary
from videodit.training.callbacks.export import DiffusersExport
from videodit.training.context import RunContext, open_run
from videodit.training.datamodule import VideoDataModule
from videodit.training.own_trainer import VideoModule
from videodit.training.preflight import preflight
from videodit.training.trainer import fit, user_callbacks

PRELOAD = [__name__, "torch.distributed.fsdp", "videodit.models.preload"]

T = TypeVar("T")


@dataclass(frozen=True)
class TrainResult:
    """What `videodit.train` returns. A notebook shows it as curves and videos."""

    dir: Path | str
    """The run folder, which is a string if it is in an object store."""
    step: int
    metrics: dict[str, Any]
    """The last logged value of each key in `metrics.jsonl`."""

    def _repr_html_(self) -> str:
        return show(self).html


@dataclass(frozen=True)
class _UserHooks:
    """The Lightning objects that `videodit.train` was given."""

    callbacks: list[Callback]
    loggers: list[Logger]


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
    hooks = _UserHooks(_listed("callbacks", callbacks, Callback), _listed("logger", logger, Logger))  # type: ignore[type-abstract]
    with harmless_output(), signals.catching(signals.REQUEUEING):
        if not isinstance(strategy, DistributedStrategy):
            if (launcher := Launcher.detect()) and launcher.tasks > 1:
                raise UserError(
                    f"{launcher.name} started {launcher.tasks} ranks, and strategy=single would "
                    "train alone on each: use strategy=fsdp or strategy=ddp"
                )
            compute = Compute.resolve(trainer.accelerator, config.precision.compute_dtype, 0)
            return _launch(config, compute, World(), hooks)
        placement = Placement.detect(trainer.devices, trainer.num_nodes)
        if placement.local_rank is not None:
            return _join_ranks(config, strategy, hooks, placement)

        gpus = 0 if trainer.accelerator == "cpu" else torch.cuda.device_count()
        if 0 < gpus < trainer.devices and strategy.backend != "gloo":
            raise UserError(
                f"trainer.devices={trainer.devices}, and this node has {counted(gpus, 'GPU')}: "
                f"use at most {gpus}, or trainer.accelerator=cpu"
            )
        try:
            copied = pickle.dumps(hooks)  # so that the ranks share no tensor
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UserError(
                f"a callback or logger cannot be copied to the ranks ({first_line(error)}): define "
                "its class at the top of a module, and open files in its `setup` hook"
            ) from None
        return run_ranks(placement, partial(_join_ranks, config, strategy, copied), PRELOAD)


def _listed(argument: str, given: Any, kind: type[T]) -> list[T]:
    items = list(given) if isinstance(given, list | tuple) else [given] if given else []
    for item in items:
        if not isinstance(item, kind):
            raise UserError(
                f"train({argument}=...) takes objects of {kind.__name__} from lightning.pytorch, "
                f"and got {item!r}"
            )
    return items


def _join_ranks(
    config: Config, strategy: DistributedStrategy, hooks: _UserHooks | bytes, placement: Placement
) -> TrainResult:
    """Run one of several ranks. `hooks` are pickled if `train` has started this process."""
    try:
        own = pickle.loads(hooks) if isinstance(hooks, bytes) else hooks
    except (AttributeError, ImportError) as error:
        raise UserError(
            f"the ranks cannot import a callback's or logger's class ({first_line(error)}): "
            "define it at the top of a module, not in a notebook"
        ) from None
    dtype = config.precision.compute_dtype
    compute = Compute.resolve(config.trainer.accelerator, dtype, placement.local_rank or 0)
    world = World.join(placement, compute.device, strategy.backend_on(compute.device))
    with silenced(not world.is_rank_zero):
        return _launch(config, compute, world, own)


def _launch(config: Config, compute: Compute, world: World, hooks: _UserHooks) -> TrainResult:
    """Run this rank's part of a launch. A signal ends it once all is saved."""
    with ExitStack() as handlers:
        try:
            with ExitStack() as stack:
                result, exporters = _run(config, compute, world, hooks, stack, handlers)
            _complete_exports(exporters, RunFolder(result.dir), config, compute, world)
            return result
        except (signals.Stopped, Abandoned) as stop:  # by now all is saved, and the folder is free
            raise conclude(stop.cause, config.slurm.requeue, world) from None


def _run(
    asked: Config,
    compute: Compute,
    world: World,
    hooks: _UserHooks,
    stack: ExitStack,
    handlers: ExitStack,
) -> tuple[TrainResult, list[DiffusersExport]]:
    """Check, set up and train. `stack` holds the folder and logs, and `handlers` the signals."""
    started, location = time.monotonic(), world.on_rank_zero(lambda: run_dir(asked))
    folder = RunFolder(location)

    # 1. Find every mistake before any weights load, and before the run folder changes.
    saved = world.on_rank_zero(lambda: saved_record(RunFolder(location), asked))
    kept = kept_settings(asked, saved) if saved else {}
    settings = with_settings(asked, kept, location)
    experts = preflight(settings, compute)
    callbacks, names = user_callbacks(settings, hooks.callbacks)
    mesh = Mesh(settings.mesh_shape, world)
    data = world.rank_zero_first(lambda: VideoDataModule(settings, compute, mesh))
    if settings.trainer.epochs and (batch := kept_batch_size(settings, saved)):  # on other ranks
        places = places_in_an_epoch(data.config.data_settings, data.sources)
        data.use_batch_of(data.config.with_epochs_of(places, batch))
    if data.config is not settings:  # the data has decided which parts of the model are in use
        experts = preflight(data.config, compute)
    _check_data(data, mesh)

    # 2. Take the folder, and find where the run stands.
    def take_folder() -> StartPoint:
        world.on_rank_zero(lambda: stack.enter_context(folder.lock()))
        return checked_start(folder, data.config, data.sources, names, world)

    context = open_run(
        data.config, data.sources, experts, compute, mesh, folder, take_folder, stack
    )
    config = context.config
    for target in edited(context.start.code, context.code):
        warn(
            f"the code of {target} has been edited since this run last saved, and the steps "
            "so far were taken with the old code: set a new run.dir to train from the start"
        )
    if kept:
        _say_what_is_kept(asked, kept, data)
    elif saved is None and config.run.dir is None:
        world.on_rank_zero(lambda: note_nearest_run(asked))
    exporters = [each for each in callbacks if isinstance(each, DiffusersExport)]
    if _is_finished(context.start, config, exporters):
        return world.on_rank_zero(lambda: _report_earlier(location, context, data)), exporters
    if config is not data.config:
        data.use_batch_of(config)

    # 3. Open the logs, and build the model.
    world.on_rank_zero(lambda: _begin(context, hooks.loggers, stack))
    start = world.on_rank_zero(lambda: keep_base(folder, config, context.start))
    world.on_all(lambda: _check_shared(folder))
    module = VideoModule(config)
    module.attach(replace(context, start=start, callbacks=names))
    print_banner(module, data, list(experts.values()))
    if module.step < module.last_step:
        try:
            world.on_all(data.encode_ahead)
        except signals.Stopped as stop:
            console.print(f"{stop.cause.name}: stopping while the data is being encoded")
            world.on_rank_zero(partial(context.check_progress, module.step, stop.cause))
            raise
    module.configure_model()

    # 4. Train. Until here there was nothing to save, so these signals ended the process.
    handlers.enter_context(signals.catching(signals.ENDING))
    fit(module, data, callbacks)
    world.on_rank_zero(folder.sync)
    stack.close()

    data.truncated = set().union(*world.all_gather(data.encoder.truncated))
    title = f"Finished step {module.step} in {format_duration(time.monotonic() - started)}"
    if module.stopped_early:
        title += ", where a callback stopped the run"
    latest = world.on_rank_zero(lambda: context.logger.latest)
    world.on_rank_zero(lambda: print_summary(title, context, latest, data))
    return TrainResult(location, module.step, latest), exporters


def _say_what_is_kept(asked: Config, kept: Iterable[str], data: VideoDataModule) -> None:
    """Name each of the run's settings that a new run of this command would not have."""
    with suppress(UserError):  # the data may not suit today's defaults
        asked = with_data(asked, data.sources)
    defaults, own = (flatten(each.model_dump(mode="json")) for each in (asked, data.config))
    for key in (key for key in kept if own[key] != defaults[key]):
        default = shorten(as_override(key, defaults[key]).partition("=")[2], 60)
        console.print(f"This run keeps {as_override(key, own[key])}. The default is {default}")


def _is_finished(start: StartPoint, config: Config, exporters: list[DiffusersExport]) -> bool:
    """Return whether an earlier launch has taken the last step, and made any export."""
    last_step = start.step if start.stopped else config.trainer.max_steps
    if start.exported_step == last_step:
        return True
    return start.step == last_step and not exporters and start.redo_from is None


def _complete_exports(
    exporters: list[DiffusersExport],
    folder: RunFolder,
    config: Config,
    compute: Compute,
    world: World,
) -> None:
    """Make the formats that the run's export still lacks. All ranks must call it.

    Calibration happens here, where the devices are free and torch's switches are as they were.
    """
    if not (exporters := [each for each in exporters if each.converts]):
        return
    gc.collect()  # the models are held in reference cycles
    with ExitStack() as stack:
        world.on_rank_zero(lambda: stack.enter_context(folder.lock()))
        for exporter in exporters:
            exporter.convert(folder, config, compute, world)


def _report_earlier(
    location: Path | str, context: RunContext, data: VideoDataModule
) -> TrainResult:
    """Print the summary of a run that an earlier launch has finished."""
    start = context.start
    step = start.step if start.stopped else context.config.trainer.max_steps
    latest = latest_values(parse_rows(context.folder.store.read(METRICS)))
    print_summary(f"This run finished earlier, at step {step}", context, latest, data)
    if start.stopped:
        checkpoint = start.checkpoint and start.checkpoint.folder
        console.print(
            "A callback stopped it. To train on, remove that callback, raise trainer.max_steps or "
            f"add resume={checkpoint}"
        )
    return TrainResult(location, step, latest)


def _begin(context: RunContext, given: list[Logger], stack: ExitStack) -> None:
    """Prepare the folder on rank 0, and open `metrics.jsonl` and the loggers until `stack` ends."""
    config, folder, start = context.config, context.folder, context.start
    if start.redo_from is not None or (not start.step and folder.adapters.names()):
        folder.set_aside(start.redo_from or 0)
    folder.begin(config.to_yaml(), start.step)
    run_id = None  # a fork into another folder must not write into the original's curves
    if start.checkpoint and folder.checkpoints.holds(start.checkpoint):
        run_id = start.checkpoint.record.dashboard_id
    settings = hyperparameters(config.model_dump(mode="json"))
    logger = config.logger.open(folder.path, settings, start.step, run_id)

    def upload_what_is_left(error_type: type[BaseException] | None, *details: object) -> None:
        if error_type is not None:
            with suppress(*EXPECTED), waiting_for("the upload of the logs", UPLOAD_SECONDS):
                folder.sync()

    stack.push(upload_what_is_left)
    stack.enter_context(context.logger.sending_to(logger, given, settings))
    stack.enter_context(context.logger.writing(folder.path / METRICS, start.step))
    folder.sync()
    keep_list(folder.store, context.sources)


def _check_data(data: VideoDataModule, mesh: Mesh) -> None:
    if any(other != data.fingerprint for other in mesh.world.all_gather(data.fingerprint)):
        raise UserError("data.train differs between the nodes: give all of them the same files")
    for bucket in data.stream.buckets:
        if (tokens := data.config.model.geometry().tokens(bucket)) < mesh.context.size:
            raise UserError(
                f"a clip of {bucket} has {tokens} tokens, too few for {mesh.context.size} ranks "
                "to split: lower strategy.ulysses or strategy.ring"
            )


def _check_shared(folder: RunFolder) -> None:
    for _ in range(60):  # NFS may go on saying that a new file is missing for a while
        if folder.store.size(METRICS) is not None:
            return
        time.sleep(1)
    raise UserError(f"not every node sees {folder.store}: put run.dir where all of them share it")
