"""One launch of a run: check everything, find where it stands, train, report."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

from videodit.assembly import outline
from videodit.config.identity import run_dir, training_keys
from videodit.config.specs import Config
from videodit.config.targets import instantiate
from videodit.core.console import format_duration
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.training.callbacks.checkpoint import Checkpointing
from videodit.training.callbacks.export import DiffusersExport
from videodit.training.callbacks.metrics import Metrics, Stopwatch
from videodit.training.callbacks.validation import Validation
from videodit.training.datamodule import VideoData
from videodit.training.journal import Journal, latest_values, read_rows
from videodit.training.module import Launch, VideoModule
from videodit.training.report import print_banner, print_summary
from videodit.training.run_folder import RunFolder
from videodit.training.trainer import fit


@dataclass(frozen=True)
class TrainResult:
    dir: Path
    step: int
    metrics: dict[str, Any]
    """The last logged value of each key in `metrics.jsonl`."""


def train(config: Config) -> TrainResult:
    """Start the run that `config` describes, or resume it. A finished run takes no step."""
    started, max_steps = time.monotonic(), config.trainer.max_steps
    # Every mistake is found before any weights load, and before the run folder changes.
    compute = Compute.resolve(config.trainer.accelerator, config.precision.compute_dtype)
    extras = [
        instantiate(f"callbacks.{name}", section, Callback)
        for name, section in config.callbacks.items()
        if section is not None
    ]
    data = VideoData(config, compute)
    experts = [outline(config.model, config.precision, name) for name in config.model.experts()]
    folder = RunFolder(run_dir(config))

    with folder.lock():
        before = folder.saved_state(training_keys(config), data.fingerprint)
        if config.resume == "never" and (before.checkpoint or before.exported_step):
            raise UserError(f"{folder.path} holds a run: use resume=auto, or set a new run.dir")
        exporters = [callback for callback in extras if isinstance(callback, DiffusersExport)]
        if before.exported_step == max_steps or (before.saved_step == max_steps and not exporters):
            latest = latest_values(read_rows(folder.metrics))
            print_summary(
                f"This run finished earlier, at step {max_steps}", folder, latest, data, None
            )
            return TrainResult(folder.path, max_steps, latest)

        settings = config.model_dump(mode="json")
        dashboard = config.logger.open(folder.path, settings, before.saved_step)
        folder.begin(config.to_yaml(), before.saved_step)
        with Journal(folder.metrics, dashboard, before.saved_step) as journal:
            launch = Launch(
                config,
                compute,
                folder,
                journal,
                sum(map(len, data.sources)),
                data.fingerprint,
                before.checkpoint,
            )
            module = VideoModule(launch)
            print_banner(module, data, experts)
            if module.step < max_steps:
                data.first_step = module.step + 1
                stopwatch = Stopwatch()
                built_in = [Metrics(data.stream, stopwatch), Validation(data), Checkpointing()]
                fit(module, data, [*built_in, *extras, stopwatch])
            else:  # stopped between its last checkpoint and its export
                module.configure_model()
                exporters[0].after_training(module)

    title = f"Finished step {module.step} in {format_duration(time.monotonic() - started)}"
    print_summary(title, folder, journal.latest, data, dashboard.location)
    return TrainResult(folder.path, module.step, journal.latest)
