"""A hyperparameter search: the trials that a Hydra sweeper plugin proposes, as resumable runs."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from videodit.config.compose import compose
from videodit.config.identity import default_name, training_keys
from videodit.config.overrides import key_of
from videodit.core.console import console, silenced, warn
from videodit.core.errors import RunError, UserError, first_line, redact_urls
from videodit.files.atomic import write_text
from videodit.files.checksums import digest_of
from videodit.files.paths import absolute
from videodit.files.store import ObjectStore, Store
from videodit.runs.folder import METRICS, RunFolder, latest_values, parse_rows
from videodit.runs.record import whole_export
from videodit.runs.settings import refuse_renamed_search
from videodit.sweeps.hydra_sweeper import Outcome, SweeperPlugin
from videodit.sweeps.jobs import (
    Job,
    JobResult,
    compose_job,
    has_peers,
    is_first_task,
    job_in,
    metric_of,
    print_best,
    print_results,
    run_jobs,
)
from videodit.sweeps.parse import Combination, Sweep, first_combination, swept_overrides
from videodit.training.preflight import not_logged

TRIALS = "trials.jsonl"
RESULTS = "optimization_results.yaml"
"""The file in which Hydra's sweepers leave what they found."""

_HIGHER_IS_BETTER = ("val/ms_ssim", "val/ssim", "val/psnr", "perf/tflops", "perf/mfu")


class Search:
    """Trains each trial that a sweeper proposes, and tells the sweeper its `optimized_metric`.

    No state of the sweeper is saved. It is seeded, so the same command proposes the same trials
    again: the finished ones return their metric at once, and the interrupted one resumes.
    """

    def __init__(self, sweep: Sweep, sweeper: SweeperPlugin) -> None:
        self._sweeper, self._launcher = sweeper, sweep.launcher
        self.example = compose_job(first_combination(sweep.overrides), sweep.launcher)
        """The config of one point in the search space, which shows most mistakes at the start."""
        self._metrics = self.example.optimized_metrics
        space = swept_overrides(sweep.overrides)
        self._check(space)
        name = digest_of(default_name(self.example), redact_urls(sorted(space)), self._metrics)[:8]
        self._folder = Store.at(self.example.run.dir or absolute(f"runs/sweep-{name}"))
        if self.example.run.dir is None:  # its name changes with the defaults, and on a move
            refuse_renamed_search(Path(self._folder.location), self.example, [*map(key_of, space)])
        self._results: dict[Path | str, JobResult] = {}
        """The results by folder, so that a trial which is proposed twice runs once."""
        self._failures: list[Exception] = []
        """The failures in the last batch of trials. It is empty while a batch runs."""
        self._rows = {Path(row["dir"]).name: row for row in parse_rows(self._folder.read(TRIALS))}
        """The rows of `trials.jsonl` by the trial's name, with those of earlier commands."""

    def run(self) -> list[JobResult]:
        """Run the search to its end, print what it found, and return every trial that ran."""
        try:
            with self._plugin_folder() as folder:
                self._sweeper.run(self._run_trials, folder, self.example.seed)
                found = None
                if (file := folder / RESULTS).exists():
                    write_text(file, found := redact_urls(file.read_text()))
        except Exception as error:
            if self._failures:  # so the sweeper raised it, on being told of them
                raise self._gave_up(error) from None
            raise
        finally:
            if self._results:
                print_results(list(self._results.values()), self._metrics)
        if found is not None:
            self._print_found(found)
        return list(self._results.values())

    def _check(self, space: list[str]) -> None:
        sweeper, settings = self._sweeper, self._sweeper.settings
        if not self._metrics:
            raise UserError(
                f"{sweeper.name} needs a metric to optimize: add optimized_metric=val/loss, or "
                "another key of metrics.jsonl such as val/ms_ssim or train/loss"
            )
        if shared := {"run.dir", "optimized_metric"} & set(map(key_of, space)):
            raise UserError(
                f"{shared.pop()} is the same for all trials of a search: give one value"
            )
        if self._launcher is None and has_peers(self.example) and not sweeper.is_repeatable:
            raise UserError(
                f"every process that runs this command has its own {sweeper.name}, and they would "
                "propose different trials: use a sampler with a seed and no storage, or start "
                "one process with hydra/launcher=submitit_slurm"
            )
        if (direction := settings.get("direction")) is None:  # a key of Optuna's
            return
        directions = direction if isinstance(direction, list) else [direction]
        if len(directions) != len(self._metrics) or {*directions} - {"minimize", "maximize"}:
            raise UserError(
                "hydra.sweeper.direction needs minimize or maximize for each metric of "
                f"optimized_metric ({', '.join(self._metrics)}), and has {', '.join(directions)}"
            )
        for metric, direction in zip(self._metrics, directions, strict=True):
            if direction == "minimize" and metric in _HIGHER_IS_BETTER:
                raise UserError(
                    f"a higher {metric} is better, and hydra.sweeper.direction=minimize would find "
                    "the worst trial: use maximize for that metric"
                )

    @contextmanager
    def _plugin_folder(self) -> Iterator[Path]:
        """Yield the local folder in which the plugin writes. Only one process's files are kept."""
        if not is_first_task():
            with TemporaryDirectory() as scratch:
                yield Path(scratch)
        elif isinstance(self._folder, ObjectStore):
            with self._folder.adding(RESULTS, lambda file: True) as scratch:
                yield scratch
        else:
            Path(self._folder.location).mkdir(parents=True, exist_ok=True)
            yield Path(self._folder.location)

    def _run_trials(self, batch: list[list[str]]) -> list[Outcome]:
        self._failures = []
        trials = [self._plan(varied) for varied in batch]
        new = {job.dir: job for job in trials if isinstance(job, Job)}
        jobs = []
        for job in new.values():
            if job.dir in self._results:
                continue
            # A finished trial takes no step, but as a job it would still wait in the queue.
            if self._launcher is not None and (result := _finished_earlier(job)):
                self._record(result)
            else:
                jobs.append(job)
        if jobs:
            titles = [f"Trial {len(self._results) + n + 1}" for n in range(len(jobs))]
            for result in run_jobs(jobs, titles, self._launcher):
                self._record(result)
        outcomes = [self._outcome(trial) for trial in trials]
        self._failures = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
        return outcomes

    def _plan(self, varied: list[str]) -> Job | UserError:
        """Return a trial's job, or the reason why its values do not go together."""
        if not varied:
            raise UserError(
                f"{self._sweeper.name} has nothing to search: add a key such as "
                "'optim.lr=interval(1e-4,1e-2)', or hydra.sweeper.params in a YAML file"
            )
        combination = Combination([*self._sweeper.fixed, *varied], varied)
        try:
            compose_job(combination, self._launcher)
        except UserError as error:
            with silenced(not is_first_task()):
                warn(f"a trial cannot run, and counts as failed: {error}")
            return error
        folder = self._folder / f"trial-{digest_of(redact_urls(sorted(varied)))[:8]}"
        return job_in(folder.location, combination, self._launcher)

    def _record(self, result: JobResult) -> None:
        """Keep a trial's result. Raise UserError if it lacks the metric, or loses its score."""
        values = {metric: metric_of(result, metric) for metric in self._metrics}
        for metric, value in values.items():
            if value is None and result.error is None:
                raise UserError(not_logged(metric, result.metrics))
            if value is not None and not math.isfinite(value):
                result = replace(result, error=f"its last {metric} is {value}")
        name, row = Path(result.dir).name, {"dir": str(result.dir), "varied": result.varied}
        if result.error is None:
            row |= {metric: result.metrics[metric] for metric in self._metrics}
        elif name in self._rows and "error" not in self._rows[name]:
            raise UserError(
                f"{result.dir} has a score from an earlier search, and fails in this one: "
                f"{result.error}\nA search with other settings needs a run.dir of its own."
            )
        else:
            row["error"] = result.error
        self._results[result.dir], self._rows[name] = result, redact_urls(row)
        if is_first_task():
            lines = [json.dumps(each) + "\n" for each in self._rows.values()]
            self._folder.write(TRIALS, "".join(lines).encode())

    def _outcome(self, trial: Job | UserError) -> Outcome:
        if isinstance(trial, UserError):
            return trial
        result = self._results[trial.dir]
        if result.error is not None:
            return RunError(f"{' '.join(result.varied)}: {result.error}")
        values = tuple(float(result.metrics[metric]) for metric in self._metrics)
        return values[0] if len(values) == 1 else values

    def _gave_up(self, error: Exception) -> Exception:
        """Return the error for a sweeper that has stopped because its trials failed."""
        if error not in self._failures:
            failure = self._failures[-1]
            if all(result.error is not None for result in self._results.values()):
                return type(failure)(f"every trial failed. The last: {failure}")
            reason = first_line(error)
            return RunError(f"{self._sweeper.name} failed ({reason}) on the trial {failure}")
        message = f"{self._sweeper.name} stopped at a failed trial, {error}"
        for key in self._sweeper.settings:
            if key.endswith("max_failure_rate"):
                message += f"\nTo search on past failed trials, add hydra.sweeper.{key}=1"
        return type(error)(message)

    def _print_found(self, text: str) -> None:
        """Name the trial whose value the plugin reports as the best, or else print its report."""
        # Plugins name the value in their own ways, and some write tags that only they can load.
        report = yaml.load(text, yaml.BaseLoader)
        reported = {v for key, v in report.items() if key.startswith("best") and isinstance(v, str)}
        metric = self._metrics[0]
        best = [
            result
            for result in self._results.values()
            if result.error is None and repr(float(result.metrics[metric])) in reported
        ]
        with silenced(not is_first_task()):
            if best:
                print_best("Best", best[0], metric)
            else:
                console.print(text.rstrip())
            console.print(f"The results are in {self._folder / RESULTS} and {TRIALS} beside it.")


def _finished_earlier(job: Job) -> JobResult | None:
    """Return the job's result if its folder holds the export of its last step."""
    folder, config = RunFolder(job.dir), compose(job.overrides)
    record = whole_export(folder.export)
    if record is None or record.step != config.trainer.max_steps:
        return None
    if record.training_keys != training_keys(config):
        return None  # the job itself will say what has changed
    metrics = latest_values(parse_rows(folder.store.read(METRICS)))
    return JobResult(**vars(job), step=record.step, metrics=metrics)
