"""Running the jobs of a sweep, here or through submitit, and the table of how they ended."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from videodit.cluster.placement import Launcher, is_first_task
from videodit.cluster.world import raised_on_all
from videodit.config.compose import compose
from videodit.config.specs import Config
from videodit.core.console import console, print_table, silenced
from videodit.core.errors import EXPECTED, UserError
from videodit.files.paths import absolute
from videodit.files.read import is_remote
from videodit.sweeps.parse import Combination, Submitit
from videodit.sweeps.submit import submit_and_wait
from videodit.training.preflight import check_optimized_metrics
from videodit.training.train import TrainResult, train

_COLUMNS = ("train/loss", "val/ms_ssim")


@dataclass(frozen=True)
class Job:
    """One run of a sweep."""

    overrides: list[str]
    """`videodit train` with these runs or resumes this job alone."""
    varied: list[str]
    """The overrides that differ between the jobs."""
    dir: Path | str
    """The run's folder. It is a string for a folder in an object store."""


@dataclass(frozen=True)
class JobResult(Job):
    """A job of a sweep and how it ended: with its last `step` and `metrics`, or an `error`."""

    step: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)
    error: str | None = None

    def number(self, metric: str) -> float | None:
        """Return the job's last value of a metric, or None if it logged no such number."""
        value = self.metrics.get(metric)
        return value if isinstance(value, int | float) else None


class Runner:
    """Runs a sweep's jobs, in this process or through submitit, and keeps how each ended.

    `review` is given each result as it arrives, and returns the one to keep.
    """

    def __init__(
        self,
        launcher: Submitit | None,
        review: Callable[[JobResult], JobResult] = lambda result: result,
    ) -> None:
        self._launcher, self._review = launcher, review
        self._rank_counts = launcher.rank_counts() if launcher else []
        self.results: dict[Path | str, JobResult] = {}
        """The results by folder, in the order in which the jobs ran."""

    def checked_config(self, combination: Combination) -> Config:
        """Return a job's config. An error names the values that set the job apart."""
        try:
            config = compose([*self._rank_counts, *combination.overrides])
            check_optimized_metrics(config)
        except UserError as error:
            raise combination.blame(error) from None
        return config

    def job(self, combination: Combination, folder: str) -> Job:
        """Return the job that runs `combination` in `folder`."""
        overrides = [*self._rank_counts, *combination.overrides, f"run.dir={folder}"]
        return Job(overrides, combination.varied, folder if is_remote(folder) else Path(folder))

    def run(self, jobs: list[Job], title: str) -> None:
        """Run the jobs. One that fails does not stop the others. `title` has `{}` for a number."""
        if self._launcher is None:
            outcomes = self._run_in_turn(jobs, title)
        else:
            root = jobs[0].dir.parent if isinstance(jobs[0].dir, Path) else Path(absolute("runs"))
            outcomes = submit_and_wait([job.overrides for job in jobs], self._launcher, root)
        for job, outcome in zip(jobs, outcomes, strict=True):
            if isinstance(outcome, str):
                self.keep(JobResult(**vars(job), error=outcome))
            else:
                self.keep(JobResult(**vars(job), step=outcome.step, metrics=outcome.metrics))

    def keep(self, result: JobResult) -> None:
        self.results[result.dir] = self._review(result)

    def print_table(self, optimized: Sequence[str]) -> None:
        """Print a row for each job, and then the error of each one that failed."""
        results = self.results.values()
        values = [dict(text.partition("=")[::2] for text in result.varied) for result in results]
        keys = list(dict.fromkeys(key for own in values for key in own))
        logged = [key for key in _COLUMNS if any(key in result.metrics for result in results)]
        columns = list(dict.fromkeys([*optimized, *logged]))
        rows = [
            [
                *(own.get(key, "-") for key in keys),
                "failed" if result.error else str(result.step),
                *("-" if (v := result.number(key)) is None else f"{v:.4g}" for key in columns),
                str(result.dir),
            ]
            for result, own in zip(results, values, strict=True)
        ]
        with silenced(not is_first_task()):
            print_table("Sweep", [*keys, "step", *columns, "folder"], rows)
            for result in results:
                if result.error:
                    console.print(f"{' '.join(result.varied) or result.dir} failed: {result.error}")

    def _run_in_turn(self, jobs: list[Job], title: str) -> Iterator[TrainResult | str]:
        for number, job in enumerate(jobs, start=len(self.results) + 1):
            with silenced(not is_first_task()):
                console.print(f"{title.format(number)}: {' '.join(job.varied)}", style="bold")
            config = compose(job.overrides)
            try:
                yield train(config)
            except (*EXPECTED, torch.OutOfMemoryError) as error:
                if has_peers(config) and not raised_on_all(error):
                    raise  # the others are still inside this job, and only our exit will end them
                console.print(f"error: {error}")
                yield str(error)
            gc.collect()  # the last job's model is held in reference cycles


def print_best(title: str, result: JobResult, metric: str) -> None:
    with silenced(not is_first_task()):
        value, settings = result.metrics[metric], " ".join(result.varied)
        console.print(f"{title} {metric}: {value:.6g}, with {settings} in {result.dir}")


def has_peers(config: Config) -> bool:
    """Return whether other processes run this same command, under a launcher or on other nodes."""
    launcher = Launcher.detect()
    return config.trainer.num_nodes > 1 or (launcher is not None and launcher.tasks > 1)
