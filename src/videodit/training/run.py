"""One launch of a run, on each of its ranks: check everything, find where it stands, train."""

import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

from videodit.cluster.world import World
from videodit.config.identity import run_dir
from videodit.config.specs import Config
from videodit.config.targets import instantiate
from videodit.core import signals
from videodit.core.console import console, format_duration
from videodit.core.device import Compute
from videodit.core.errors import EXPECTED, UserError
from videodit.export.diffusers import config_of
from videodit.parallel.mesh import Mesh
from videodit.runs.export import keep_base
from videodit.runs.folder import METRICS, RunFolder
from videodit.runs.metrics import latest_values, parse_rows
from videodit.runs.resume import Start, find_start
from videodit.serving.display import show
from videodit.training.arithmetic import arithmetic
from videodit.training.callbacks.checkpoint import Checkpointing
from videodit.training.callbacks.diagnostics import Diagnostics
from videodit.training.callbacks.export import DiffusersExport
from videodit.training.callbacks.metrics import Metrics, Stopwatch
from videodit.training.callbacks.preemption import Preemption, check_progress, conclude
from videodit.training.callbacks.profiler import Profiler
from videodit.training.callbacks.validation import Validation
from videodit.training.datamodule import VideoData
from videodit.training.journal import Journal
from videodit.training.launch import Launch
from videodit.training.module import VideoModule
from videodit.training.preflight import check_adapter_files, preflight
from videodit.training.report import print_banner, print_summary
from videodit.training.trainer import fit


@dataclass(frozen=True)
class TrainResult:
    dir: Path | str
    """A string for a folder in an object store."""
    step: int
    metrics: dict[str, Any]
    """The last logged value of each key in `metrics.jsonl`."""

    def _repr_html_(self) -> str:
        return show(self).html


def run(config: Config, compute: Compute, world: World) -> TrainResult:
    with ExitStack() as listening:
        try:
            return _run(config, compute, world, listening)
        except signals.Stopped as stop:  # by now all is saved, and the folder is free
            raise conclude(stop.cause, config.slurm.requeue, world) from None


def _run(config: Config, compute: Compute, world: World, listening: ExitStack) -> TrainResult:
    started, max_steps, location = time.monotonic(), config.trainer.max_steps, run_dir(config)
    # Every mistake is found before any weights load, and before the run folder changes.
    experts = preflight(config, compute)
    extras = [
        instantiate(f"callbacks.{name}", section, Callback)
        for name, section in config.callbacks.items()
        if section is not None
    ]
    mesh = Mesh(config.mesh_shape, world)
    data = world.first_then_rest(lambda: VideoData(config, compute, mesh))
    if data.config is not config:  # the data has decided which parts of the model are in use
        config, experts = data.config, preflight(data.config, compute)
    _check_data(config, data, mesh)
    first_model, _ = next(iter(experts.values()))
    attention = listening.enter_context(arithmetic(config, compute, world, first_model))
    folder = RunFolder(location)

    with ExitStack() as files:
        world.on_first(lambda: files.enter_context(folder.lock()))
        start = world.on_first(lambda: find_start(folder, config, data.fingerprint))
        at_end = start.step == max_steps and not _exporters(extras) and start.redo_from is None
        if start.exported_step == max_steps or at_end:
            for exporter in _exporters(extras):
                world.on_first(partial(exporter.convert, folder, config))
            latest = latest_values(parse_rows(world.on_first(lambda: folder.store.read(METRICS))))
            title = f"This run finished earlier, at step {max_steps}"
            world.on_first(lambda: print_summary(title, config, folder, latest, data, None))
            return TrainResult(location, max_steps, latest)
        if start.global_batch_size:
            config = config.with_global_batch_size(start.global_batch_size)
            data.use_batch_of(config)

        if start.checkpoint is None:
            world.on_first(lambda: check_adapter_files(config, experts))

        journal = Journal()
        world.on_first(lambda: _begin(config, folder, start, journal, files))
        start = world.on_first(lambda: keep_base(folder, config, start))
        world.on_all(lambda: _check_shared(folder))
        samples = sum(map(len, data.sources))
        models = {name: config_of(model) for name, (model, _) in experts.items()}
        module = VideoModule(
            Launch(config, compute, mesh, folder, journal, start, samples, data.fingerprint, models)
        )
        print_banner(module, data, list(experts.values()), attention)
        if start.step < max_steps:
            world.on_all(data.encode_ahead)
        module.configure_model()

        # Until here there was nothing to save, so these signals ended the process at once.
        listening.enter_context(signals.catching(signals.ENDING))
        _train(module, data, extras)
        world.on_first(journal.close)
        world.on_first(folder.sync)

    data.count_truncated()
    title = f"Finished step {module.step} in {format_duration(time.monotonic() - started)}"
    dashboard = journal.dashboard.location
    world.on_first(lambda: print_summary(title, config, folder, journal.latest, data, dashboard))
    return TrainResult(location, module.step, world.on_first(lambda: journal.latest))


def _train(module: VideoModule, data: VideoData, extras: list[Callback]) -> None:
    stopwatch, validation, saving = Stopwatch(), Validation(data), Checkpointing(module)
    try:
        if module.step < module.config.trainer.max_steps:
            data.first_step = module.step + 1
            built_in = [
                Metrics(data.stream, stopwatch),
                Profiler(),
                Diagnostics(),
                validation,
                saving,
            ]
            fit(module, data, [*built_in, *extras, Preemption(), stopwatch])
        else:  # stopped between its last checkpoint and its export
            for callback in (validation, saving, Preemption()):
                callback.before_training(module)
            for exporter in _exporters(extras):
                exporter.after_training(module)
    except signals.Stopped as stop:
        console.print(f"{stop.cause.name}: saving and stopping at step {module.step}.")
        saving.save(module)
        saving.wait()
        module.launch.world.on_first(partial(check_progress, module, stop.cause))
        raise
    finally:
        saving.close()


def _exporters(callbacks: list[Callback]) -> list[DiffusersExport]:
    return [callback for callback in callbacks if isinstance(callback, DiffusersExport)]


def _begin(
    config: Config, folder: RunFolder, start: Start, journal: Journal, files: ExitStack
) -> None:
    if start.redo_from is not None:
        folder.set_aside(start.redo_from)
    folder.begin(config.to_yaml(), start.step)
    run_id = None  # a fork into another folder must not write into the original's curves
    if start.checkpoint and folder.checkpoints.holds(start.checkpoint):
        run_id = start.checkpoint.record.dashboard_id
    dashboard = config.logger.open(folder.path, config.model_dump(mode="json"), start.step, run_id)

    def upload_what_is_left(error_type: type[BaseException] | None, *details: object) -> None:
        if error_type is not None:
            with suppress(*EXPECTED):
                folder.sync()

    files.push(upload_what_is_left)
    files.enter_context(journal.writing(folder.path / METRICS, dashboard, start.step))
    folder.sync()


def _check_data(config: Config, data: VideoData, mesh: Mesh) -> None:
    if any(other != data.fingerprint for other in mesh.world.share(data.fingerprint)):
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
