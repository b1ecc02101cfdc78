"""A sweep: several runs, each in a resumable folder of its own, and a table of how they ended."""

import re
from collections import Counter
from collections.abc import Sequence
from os import PathLike

from videodit.config.compose import compose
from videodit.config.overrides import config_dir_override
from videodit.config.sections import best_of
from videodit.core import signals
from videodit.core.errors import UserError, redact_urls
from videodit.files.checksums import digest_of
from videodit.files.store import Store
from videodit.runs.folder import CONFIG
from videodit.runs.settings import run_dir
from videodit.sweeps.jobs import (
    Job,
    compose_job,
    job_in,
    metric_of,
    print_best,
    print_results,
    run_jobs,
)
from videodit.sweeps.jobs import JobResult as JobResult
from videodit.sweeps.parse import Submitit, Sweep, combinations, read_sweep
from videodit.sweeps.search import Search


def sweep(
    overrides: Sequence[str], *, config_dir: str | PathLike[str] | None = None
) -> list[JobResult]:
    """Run `python train.py -m OVERRIDES`, and return how each job ended.

    The jobs are every combination of the swept values, and one that fails does not stop the
    others. With `hydra/sweeper=optuna`, or another plugin, they are the trials that it proposes.
    """
    if isinstance(overrides, str):
        raise UserError(f"sweep takes a list of overrides: use sweep({overrides.split()})")
    if config_dir is not None:
        overrides = [config_dir_override(config_dir), *overrides]
    return run_sweep(read_sweep(overrides))


def run_sweep(sweep: Sweep) -> list[JobResult]:
    """Run a sweeper plugin's trials, or else every combination, and print the results."""
    if sweep.sweeper is not None:
        with signals.catching(signals.REQUEUEING):
            return Search(sweep, sweep.sweeper).run()
    jobs = plan_jobs(sweep.overrides, sweep.launcher)
    optimized = compose(jobs[0].overrides).optimized_metrics
    titles = [f"Job {number + 1} of {len(jobs)}" for number in range(len(jobs))]
    with signals.catching(signals.REQUEUEING):
        results = list(run_jobs(jobs, titles, sweep.launcher))
    print_results(results, optimized)
    for metric in optimized:
        _print_extreme(results, metric)
    return results


def plan_jobs(overrides: Sequence[str], launcher: Submitit | None = None) -> list[Job]:
    """Return a job for each combination of the swept values, having checked all their configs."""
    chosen = combinations(overrides)
    configs = [compose_job(combination, launcher) for combination in chosen]
    folders = [str(run_dir(config)) for config in configs]
    # Default folders collide when the jobs differ in keys that do not affect training.
    sharing = Counter(folders)
    labels = _labels([redact_urls(combination.varied) for combination in chosen])
    jobs = []
    for combination, config, folder, label in zip(chosen, configs, folders, labels, strict=True):
        if sharing[folder] > 1:
            folder = f"{folder}{'/' if config.run.dir else '-'}{label}"
        elif config.run.dir:
            _refuse_sweep_root(Store.at(folder))
        jobs.append(job_in(folder, combination, launcher))
    return jobs


def _print_extreme(results: list[JobResult], metric: str) -> None:
    """Name the job with the lowest value of a cost, or the highest value of any other metric."""
    scored = [result for result in results if metric_of(result, metric) is not None]
    if len(scored) > 1:
        is_lower_better = best_of(metric) == "min"
        title, choose = ("Lowest", min) if is_lower_better else ("Highest", max)
        print_best(title, choose(scored, key=lambda result: result.metrics[metric]), metric)


def _refuse_sweep_root(folder: Store) -> None:
    """Raise UserError if the folder holds jobs: one of them alone would start afresh beside it."""
    for name in folder.names():
        if (folder / name).size(CONFIG) is not None:
            raise UserError(
                f"{folder} holds the jobs of a wider sweep: give all its values again, or name one "
                f"job, as in run.dir={folder / name}"
            )


def _labels(varied: list[list[str]]) -> list[str]:
    """Return a folder name for each job, with no `=` or comma, so that it needs no quotes."""
    plain = ["_".join(re.sub(r"[^\w.]+", "-", text).strip("-") for text in own) for own in varied]
    counts = Counter(label.lower() for label in plain)
    return [
        label
        if counts[label.lower()] == 1 and len(label) <= 120
        else f"{label[:100]}-{digest_of(own)[:8]}"
        for label, own in zip(plain, varied, strict=True)
    ]
