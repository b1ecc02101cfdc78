"""A sweep: several runs, each in a resumable folder of its own, and a table of how they ended."""

import gc
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from videodit.cluster.placement import Launcher
from videodit.cluster.world import raised_on_all
from videodit.config.compose import compose
from videodit.config.identity import run_dir
from videodit.config.overrides import config_dir_override
from videodit.config.sweep import Submitit, combinations, submitit_settings
from videodit.core import signals
from videodit.core.console import console, print_table, silenced
from videodit.core.digest import digest_of
from videodit.core.errors import EXPECTED, UserError
from videodit.core.paths import absolute
from videodit.data.files import is_remote
from videodit.runs.folder import CONFIG
from videodit.runs.store import Store
from videodit.training import submit
from videodit.training.ranks import train
from videodit.training.run import TrainResult

_COLUMNS = ("train/loss", "val/ms_ssim")


@dataclass(frozen=True)
class Job:
    overrides: list[str]
    """`videodit train` with these runs or resumes this job alone."""
    varied: list[str]
    dir: Path | str


@dataclass(frozen=True)
class JobResult(Job):
    step: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


def sweep(
    overrides: Sequence[str], *, config_dir: str | PathLike[str] | None = None
) -> list[JobResult]:
    """`python train.py -m OVERRIDES`. A job that fails does not stop the others."""
    if isinstance(overrides, str):
        raise UserError(f"sweep takes a list of overrides: use sweep({overrides.split()})")
    overrides = [*([] if config_dir is None else [config_dir_override(config_dir)]), *overrides]
    launcher = submitit_settings(overrides)
    jobs = plan_jobs(overrides, launcher)
    with signals.catching(signals.REQUEUEING):
        if launcher is None:
            outcomes = _run_in_turn(jobs)
        else:
            root = Path(jobs[0].dir).parent if isinstance(jobs[0].dir, Path) else absolute("runs")
            outcomes = submit.submit_and_wait([job.overrides for job in jobs], launcher, Path(root))
        results = [
            JobResult(**vars(job), error=outcome)
            if isinstance(outcome, str)
            else JobResult(**vars(job), step=outcome.step, metrics=outcome.metrics)
            for job, outcome in zip(jobs, outcomes, strict=True)
        ]
    _print_results(results)
    return results


def plan_jobs(overrides: Sequence[str], launcher: Submitit | None = None) -> list[Job]:
    """Every job's config is checked before the first one starts."""
    planned = []
    for combination in combinations(overrides):
        own = [*(submit.rank_counts(launcher) if launcher else []), *combination.overrides]
        try:
            config = compose(own)
        except UserError as error:
            raise UserError(f"{' '.join(combination.varied)}: {error}".lstrip(": ")) from None
        planned.append((own, combination.varied, str(run_dir(config)), config.run.dir))
    # Default folders collide when the jobs differ in keys that do not affect training.
    sharing = Counter(folder for _, _, folder, _ in planned)
    labels = _labels([varied for _, varied, _, _ in planned])
    jobs = []
    for (own, varied, folder, given), label in zip(planned, labels, strict=True):
        if sharing[folder] > 1:
            folder = f"{folder}{'/' if given else '-'}{label}"
        elif given:
            _refuse_sweep_root(Store.at(folder))
        place = folder if is_remote(folder) else Path(folder)
        jobs.append(Job([*own, f"run.dir={folder}"], varied, place))
    return jobs


def _refuse_sweep_root(folder: Store) -> None:
    """One job alone would start afresh beside the folder that it had in the wider sweep."""
    for name in folder.names():
        if (folder / name).size(CONFIG) is not None:
            raise UserError(
                f"{folder} holds the jobs of a wider sweep: give all its values again, or name one "
                f"job, as in run.dir={folder / name}"
            )


def _labels(varied: list[list[str]]) -> list[str]:
    """Folder names with no `=` or comma, so that they work unquoted as an override."""
    plain = ["_".join(re.sub(r"[^\w.]+", "-", text).strip("-") for text in own) for own in varied]
    counts = Counter(label.lower() for label in plain)
    return [
        label
        if counts[label.lower()] == 1 and len(label) <= 120
        else f"{label[:100]}-{digest_of(own)[:8]}"
        for label, own in zip(plain, varied, strict=True)
    ]


def _run_in_turn(jobs: list[Job]) -> Iterator[TrainResult | str]:
    for number, job in enumerate(jobs, start=1):
        with silenced(not _is_first()):
            console.print(f"Job {number} of {len(jobs)}: {' '.join(job.varied)}", style="bold")
        config, launcher = compose(job.overrides), Launcher.detect()
        try:
            yield train(config)
        except (*EXPECTED, torch.OutOfMemoryError) as error:
            has_peers = config.trainer.num_nodes > 1 or (launcher and launcher.tasks > 1)
            if has_peers and not raised_on_all(error):
                raise  # the others are still inside this job, and only our exit will end them
            console.print(f"error: {error}")
            yield str(error)
        gc.collect()  # the last job's model is held in reference cycles


def _is_first() -> bool:
    launcher = Launcher.detect()
    return launcher is None or launcher.task == 0


def _print_results(results: list[JobResult]) -> None:
    keys = [text.partition("=")[0] for text in results[0].varied]
    columns = [key for key in _COLUMNS if any(key in result.metrics for result in results)]
    rows = [
        [
            *(text.partition("=")[2] for text in result.varied),
            "failed" if result.error else str(result.step),
            *(f"{result.metrics[key]:.4g}" if key in result.metrics else "-" for key in columns),
            str(result.dir),
        ]
        for result in results
    ]
    with silenced(not _is_first()):
        print_table("Sweep", [*keys, "step", *columns, "folder"], rows)
        for result in (result for result in results if result.error):
            console.print(f"{' '.join(result.varied) or result.dir} failed: {result.error}")
