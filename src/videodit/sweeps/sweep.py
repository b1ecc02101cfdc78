"""`videodit.sweep`, and its grid: a resumable run for each combination of the swept values."""

import re
from collections import Counter
from collections.abc import Sequence
from os import PathLike

from videodit.config.compose import compose
from videodit.config.overrides import config_dir_override
from videodit.config.sections import best_of
from videodit.config.specs import Config
from videodit.core import signals
from videodit.core.errors import UserError, redact_urls
from videodit.files.checksums import digest_of
from videodit.files.store import Store
from videodit.runs.folder import CONFIG
from videodit.runs.settings import run_dir
from videodit.sweeps.parse import Sweep, combinations, read_sweep
from videodit.sweeps.runner import Job, JobResult, Runner, print_best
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
    with signals.catching(signals.REQUEUEING):
        if sweep.plugin is not None:
            return Search(sweep).run()
        runner = Runner(sweep.launcher)
        jobs = _grid(sweep, runner)
        runner.run(jobs, f"Job {{}} of {len(jobs)}")
    results, optimized = list(runner.results.values()), compose(jobs[0].overrides).optimized_metrics
    runner.print_table(optimized)
    for metric in optimized:
        scored = [result for result in results if result.number(metric) is not None]
        if len(scored) > 1:
            title, choose = ("Lowest", min) if best_of(metric) == "min" else ("Highest", max)
            print_best(title, choose(scored, key=lambda result: result.metrics[metric]), metric)
    return results


def sweep_configs(sweep: Sweep) -> list[Config]:
    """Return the config of each job of a grid, or of one point in a search's space."""
    if sweep.plugin is not None:
        return [Search(sweep).example]
    return [compose(job.overrides) for job in _grid(sweep, Runner(sweep.launcher))]


def _grid(sweep: Sweep, runner: Runner) -> list[Job]:
    """Return a job for each combination of the swept values, having checked all their configs."""
    chosen = combinations(sweep.overrides)
    configs = [runner.checked_config(combination) for combination in chosen]
    folders = [str(run_dir(config)) for config in configs]
    # Default folders collide when the jobs differ in keys that do not affect training.
    sharing = Counter(folders)
    varied = [redact_urls(combination.varied) for combination in chosen]
    # A label has no `=` or comma, so that it needs no quotes.
    plain = ["_".join(re.sub(r"[^\w.]+", "-", text).strip("-") for text in own) for own in varied]
    counts = Counter(label.lower() for label in plain)
    labels = [
        label
        if counts[label.lower()] == 1 and len(label) <= 120
        else f"{label[:100]}-{digest_of(own)[:8]}"
        for label, own in zip(plain, varied, strict=True)
    ]
    jobs = []
    for combination, config, folder, label in zip(chosen, configs, folders, labels, strict=True):
        if sharing[folder] > 1:
            folder = f"{folder}{'/' if config.run.dir else '-'}{label}"
        elif config.run.dir:  # one job of a sweep alone would start afresh beside the others
            root = Store.at(folder)
            for name in root.names():
                if (root / name).size(CONFIG) is not None:
                    raise UserError(
                        f"{root} holds the jobs of a wider sweep: give all its values again, or "
                        f"name one job, as in run.dir={root / name}"
                    )
        jobs.append(runner.job(combination, folder))
    return jobs
