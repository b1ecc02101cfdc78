"""`videodit.train`: starting the ranks, and what each does in one launch of a run."""

import gc
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from signal import Signals
from textwrap import shorten
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger

from videodit.cluster.placement import Launcher, Placement
from videodit.cluster.preemption import conclude
from videodit.cluster.processes import run_ranks
from videodit.cluster.world import World
from videodit.config.own_code import code_digests, edited
from videodit.config.specs import Config
from videodit.core import signals
from videodit.core.console import console, counted, format_duration, silenced, warn
from videodit.core.device import Compute
from videodit.core.errors import EXPECTED, UserError
from videodit.core.spec import flatten
from videodit.core.streams import harmless_output
from videodit.core.waiting import UPLOAD_SECONDS, Abandoned, waiting_for
from videodit.export.dense import keep_base
from videodit.export.diffusers import config_of
from videodit.parallel.mesh import Mesh
from videodit.parallel.strategy import DistributedStrategy
from videodit.runs.folder import METRICS, RunFolder, latest_values, parse_rows
from videodit.runs.history import show
from videodit.runs.inputs import keep_list
from videodit.runs.resume import (
    StartPoint,
    checked_start,
    find_start,
    kept_batch_size,
    saved_record,
)
from videodit.runs.settings import (
    as_override,
    kept_settings,
    note_nearest_run,
    run_dir,
    with_settings,
)
from videodit.tracking import hyperparameters
from videodit.training.additions import UserHooks, user_callbacks
from videodit.training.auto_checkpointing import choose_level
from videodit.training.banner import print_banner, print_summary
from videodit.training.callbacks.export import DiffusersExport
from videodit.training.context import RunContext
from videodit.training.datamodule import VideoDataModule
from videodit.training.loggers import JsonlLogger
from videodit.training.module import VideoModule
from videodit.training.preflight import arithmetic, check_adapter_files, preflight
from videodit.training.trainer import fit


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


def run(config: Config, compute: Compute, world: World, additions: UserHooks) -> TrainResult:
    """Run this rank's part of a launch. A signal ends it once all is saved."""
    with ExitStack() as process_state:
        try:
            with ExitStack() as flags:
                result, exporters = _run(config, compute, world, additions, process_state, flags)
            _complete_exports([each for each in exporters if each.converts], result, config, world)
            return result
        except (signals.Stopped, Abandoned) as stop:  # by now all is saved, and the folder is free
            raise conclude(stop.cause, config.slurm.requeue, world) from None


def _run(
    config: Config,
    compute: Compute,
    world: World,
    additions: UserHooks,
    process_state: ExitStack,
    flags: ExitStack,
) -> tuple[TrainResult, list[DiffusersExport]]:
    started, location = time.monotonic(), world.on_rank_zero(lambda: run_dir(config))

    # 1. Find every mistake before any weights load, and before the run folder changes.
    saved = world.on_rank_zero(lambda: saved_record(RunFolder(location), config))
    asked, kept = config, kept_settings(config, saved) if saved else {}
    config = with_settings(config, kept, location)
    experts = preflight(config, compute)
    callbacks, callback_names = user_callbacks(config, additions.callbacks)
    mesh = Mesh(config.mesh_shape, world)
    data = world.rank_zero_first(lambda: VideoDataModule(config, compute, mesh))
    if config.trainer.epochs and (batch := kept_batch_size(config, saved)):  # on other ranks
        data.use_batch_of(data.config.with_epochs_of(sum(map(len, data.sources)), batch))
    if data.config is not config:  # the data has decided which parts of the model are in use
        config, experts = data.config, preflight(data.config, compute)
    _check_data(config, data, mesh)
    first_model, _ = next(iter(experts.values()))
    attention = flags.enter_context(arithmetic(config, compute, world, first_model))

    with ExitStack() as files:
        # 2. Take the folder, and find where the run stands.
        folder, code = RunFolder(location), code_digests(config)
        world.on_rank_zero(lambda: files.enter_context(folder.lock()))
        find = partial(find_start, folder, config, data.sources, callback_names)
        start = checked_start(find, folder, config.trainer.max_steps, world)
        for target in edited(start.code, code):
            warn(
                f"the code of {target} has been edited since this run last saved, and the steps "
                "so far were taken with the old code: set a new run.dir to train from the start"
            )
        if kept:
            _say_what_is_kept(asked, config, kept, data)
        elif saved is None and config.run.dir is None:
            world.on_rank_zero(lambda: note_nearest_run(asked))
        exporters = [each for each in callbacks if isinstance(each, DiffusersExport)]
        if _is_finished(start, config, exporters):
            earlier = world.on_rank_zero(lambda: _report_earlier(location, config, start, data))
            return earlier, exporters
        if start.global_batch_size:
            config = config.with_global_batch_size(start.global_batch_size)
            data.use_batch_of(config)
        if start.checkpoint is None:
            world.on_rank_zero(lambda: check_adapter_files(config, experts))

        # 3. Open the logs, and build the model.
        jsonl = JsonlLogger()
        world.on_rank_zero(lambda: _begin(config, folder, start, jsonl, additions, files))
        world.on_rank_zero(lambda: keep_list(folder.store, data.sources))
        start = world.on_rank_zero(lambda: keep_base(folder, config, start))
        world.on_all(lambda: _check_shared(folder))
        models = {name: config_of(model) for name, (model, _) in experts.items()}
        facts = (sum(map(len, data.sources)), data.fingerprint, models, code, callback_names)
        level = choose_level(config, data.sources, compute, folder.store, world)
        module = VideoModule(config)
        module.attach(RunContext(config, compute, mesh, folder, jsonl, start, *facts, level))
        print_banner(module, data, list(experts.values()), attention)
        if module.step < module.last_step:
            try:
                world.on_all(data.encode_ahead)
            except signals.Stopped as stop:
                console.print(f"{stop.cause.name}: stopping while the data is being encoded")
                world.on_rank_zero(partial(module.context.check_progress, module.step, stop.cause))
                raise
        module.configure_model()

        # 4. Train. Until here there was nothing to save, so these signals ended the process.
        process_state.enter_context(signals.catching(signals.ENDING))
        fit(module, data, callbacks)
        world.on_rank_zero(folder.sync)

    data.count_truncated()
    title = f"Finished step {module.step} in {format_duration(time.monotonic() - started)}"
    if module.stopped_early:
        title += ", where a callback stopped the run"
    world.on_rank_zero(
        lambda: print_summary(title, config, folder, jsonl.latest, data, jsonl.location)
    )
    return TrainResult(location, module.step, world.on_rank_zero(lambda: jsonl.latest)), exporters


def _say_what_is_kept(
    asked: Config, config: Config, kept: Iterable[str], data: VideoDataModule
) -> None:
    """Name each of the run's settings that a new run of this command would not have."""
    with suppress(UserError):  # the data may not suit today's defaults
        asked = asked.with_data(data.sources)
    defaults, own = (flatten(each.model_dump(mode="json")) for each in (asked, config))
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
    exporters: list[DiffusersExport], result: TrainResult, config: Config, world: World
) -> None:
    """Make the formats that the run's export still lacks. A signal stops all ranks.

    Calibration happens here, where the device is free and torch's switches are as they were.
    """
    if not exporters:
        return
    gc.collect()  # the models are held in reference cycles

    def convert() -> Signals | None:
        folder = RunFolder(result.dir)
        try:
            with folder.lock():
                for exporter in exporters:
                    exporter.convert(folder, config)
        except signals.Stopped as stop:
            return stop.cause
        return None

    if cause := world.on_rank_zero(convert):
        raise signals.Stopped(cause)


def _report_earlier(
    location: Path | str, config: Config, start: StartPoint, data: VideoDataModule
) -> TrainResult:
    """Print the summary of a run that an earlier launch has finished."""
    folder, step = RunFolder(location), start.step if start.stopped else config.trainer.max_steps
    latest = latest_values(parse_rows(folder.store.read(METRICS)))
    print_summary(f"This run finished earlier, at step {step}", config, folder, latest, data, None)
    if start.stopped:
        checkpoint = start.checkpoint and start.checkpoint.folder
        console.print(
            "A callback stopped it. To train on, remove that callback, raise trainer.max_steps or "
            f"add resume={checkpoint}"
        )
    return TrainResult(location, step, latest)


def _begin(
    config: Config,
    folder: RunFolder,
    start: StartPoint,
    jsonl: JsonlLogger,
    additions: UserHooks,
    files: ExitStack,
) -> None:
    """Prepare the folder on rank 0, and open `metrics.jsonl` and the loggers until `files` ends."""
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

    files.push(upload_what_is_left)
    files.enter_context(jsonl.sending_to(logger, additions.loggers, settings))
    files.enter_context(jsonl.writing(folder.path / METRICS, start.step))
    folder.sync()


def _check_data(config: Config, data: VideoDataModule, mesh: Mesh) -> None:
    if any(other != data.fingerprint for other in mesh.world.all_gather(data.fingerprint)):
        raise UserError("data.train differs between the nodes: give all of them the same files")
    for bucket in data.stream.buckets:
        if (tokens := config.model.geometry().tokens(bucket)) < mesh.context.size:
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
