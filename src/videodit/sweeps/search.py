"""A hyperparameter search: the trials that a Hydra sweeper plugin proposes, as resumable runs."""

import copy
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import yaml
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from videodit.cluster.placement import is_first_task
from videodit.config.compose import compose
from videodit.config.identity import default_name, training_keys
from videodit.config.isolation import own_hydra
from videodit.config.messages import explain_composition
from videodit.config.overrides import SEARCH_PATH, is_inside_a_role, key_of, quote_text
from videodit.config.sections import best_of
from videodit.core.console import console, silenced, warn
from videodit.core.errors import RunError, UserError, first_line, redact_urls
from videodit.core.spec import flatten
from videodit.files.atomic import write_text
from videodit.files.checksums import digest_of
from videodit.files.paths import absolute
from videodit.files.store import ObjectStore, Store
from videodit.runs.folder import METRICS, RunFolder, latest_values, parse_rows
from videodit.runs.record import whole_export
from videodit.runs.settings import refuse_renamed_search
from videodit.sweeps.parse import Combination, Sweep, first_combination, swept_overrides
from videodit.sweeps.runner import Job, JobResult, Runner, has_peers, print_best
from videodit.training.preflight import not_logged

_TRIALS = "trials.jsonl"
_RESULTS = "optimization_results.yaml"
"""The file in which Hydra's sweepers leave what they found."""

_Outcome = float | tuple[float, ...] | Exception
"""A trial's value of each optimized metric, or the reason why it has none."""


class Search:
    """Trains each trial that a sweeper proposes, and tells the sweeper its `optimized_metric`.

    No state of the sweeper is saved. It is seeded, so the same command proposes the same trials
    again: the finished ones return their metric at once, and the interrupted one resumes.
    """

    def __init__(self, sweep: Sweep) -> None:
        assert sweep.plugin is not None
        self._plugin, self._is_submitted = sweep.plugin, sweep.launcher is not None
        hydra = self._plugin.config.hydra
        self._name = f"hydra/sweeper={hydra.runtime.choices['hydra/sweeper']}"
        self._settings = flatten(cast(Any, OmegaConf.to_container(hydra.sweeper, enum_to_str=True)))
        """The keys of `hydra.sweeper`, dotted, with their interpolations unresolved."""
        self._runner = Runner(sweep.launcher, self._review)
        self.example = self._runner.checked_config(first_combination(sweep.overrides))
        """The config of one point in the search space, which shows most mistakes at the start."""
        self._metrics = self.example.optimized_metrics
        space = swept_overrides(sweep.overrides)
        self._check(space)
        name = digest_of(default_name(self.example), redact_urls(sorted(space)), self._metrics)[:8]
        self._folder = Store.at(self.example.run.dir or absolute(f"runs/sweep-{name}"))
        if self.example.run.dir is None:  # its name changes with the defaults, and on a move
            refuse_renamed_search(Path(self._folder.location), self.example, [*map(key_of, space)])
        self._has_launched = False
        self._failures: list[Exception] = []
        """The failures in the last batch of trials. It is empty while a batch runs."""
        self._rows = {Path(row["dir"]).name: row for row in parse_rows(self._folder.read(_TRIALS))}
        """The rows of `trials.jsonl` by the trial's name, with those of earlier commands."""

    def run(self) -> list[JobResult]:
        """Run the search to its end, print what it found, and return every trial that ran."""
        results = self._runner.results
        try:
            with self._plugin_folder() as folder:
                self._run_plugin(folder)
                found = None
                if (file := folder / _RESULTS).exists():
                    write_text(file, found := redact_urls(file.read_text()))
        except Exception as error:
            if self._failures:  # so the sweeper raised it, on being told of them
                raise self._gave_up(error) from None
            raise
        finally:
            if results:
                self._runner.print_table(self._metrics)
        if found is not None:
            self._print_found(found)
        return list(results.values())

    def _check(self, space: list[str]) -> None:
        if not self._metrics:
            raise UserError(
                f"{self._name} needs a metric to optimize: add optimized_metric=val/loss, or "
                "another key of metrics.jsonl such as val/ms_ssim or train/loss"
            )
        if shared := {"run.dir", "optimized_metric"} & set(map(key_of, space)):
            raise UserError(
                f"{shared.pop()} is the same for all trials of a search: give one value"
            )
        if not self._is_submitted and has_peers(self.example) and not self._seed_keys():
            raise UserError(
                f"every process that runs this command has its own {self._name}, and they would "
                "propose different trials: use a sampler with a seed and no storage, or start "
                "one process with hydra/launcher=submitit_slurm"
            )
        if (direction := self._settings.get("direction")) is None:  # a key of Optuna's
            return
        directions = direction if isinstance(direction, list) else [direction]
        if len(directions) != len(self._metrics) or {*directions} - {"minimize", "maximize"}:
            raise UserError(
                "hydra.sweeper.direction needs minimize or maximize for each metric of "
                f"optimized_metric ({', '.join(self._metrics)}), and has {', '.join(directions)}"
            )
        for metric, direction in zip(self._metrics, directions, strict=True):
            if direction == "minimize" and best_of(metric) == "max":
                raise UserError(
                    f"a higher {metric} is better, and hydra.sweeper.direction=minimize would find "
                    "the worst trial: use maximize for that metric"
                )

    def _seed_keys(self) -> list[str]:
        """Return the keys, such as Optuna's `sampler.seed`, that make the sweeper repeat itself.

        A study with `storage` has none: it goes on from the trials that it holds, and a seed would
        only make it propose those again.
        """
        if self._settings.get("storage"):
            return []
        return [
            key
            for key in self._settings
            if key.rpartition(".")[2] in ("seed", "random_seed")
            and not key.startswith(("params.", "parametrization."))  # a `seed` that is searched
        ]

    @contextmanager
    def _plugin_folder(self) -> Iterator[Path]:
        """Yield the local folder in which the plugin writes. Only one process's files are kept."""
        if not is_first_task():
            with TemporaryDirectory() as scratch:
                yield Path(scratch)
        elif isinstance(self._folder, ObjectStore):
            with self._folder.adding(_RESULTS, lambda file: True) as scratch:
                yield scratch
        else:
            Path(self._folder.location).mkdir(parents=True, exist_ok=True)
            yield Path(self._folder.location)

    def _run_plugin(self, folder: Path) -> None:
        """Let the plugin propose trials until it is done. It writes its own files in `folder`."""
        config = copy.deepcopy(self._plugin.config)
        config.hydra.sweep.dir = str(folder)
        config.hydra.launcher = {"_target_": "hydra_plugins.videodit_launcher.BatchLauncher"}
        for key in self._seed_keys():
            if self._settings[key] is None:
                OmegaConf.update(config.hydra.sweeper, key, self.example.seed)
        with own_hydra():
            loader = _ConfigLoader(GlobalHydra.instance().config_loader().get_search_path())
        try:
            sweeper = Plugins.instance().instantiate_sweeper(
                hydra_context=HydraContext(loader, Callbacks()),
                task_function=self._run_trials,
                config=config,
            )
        except (HydraException, OmegaConfBaseException, ImportError) as error:
            raise self._cannot_start(error) from None
        fixed = [quote_text(text) for text in self._plugin.fixed if key_of(text) != SEARCH_PATH]
        try:
            sweeper.sweep([*fixed, *self._plugin.swept])
        except HydraException as error:
            raise UserError(explain_composition(error)) from None
        except (ValueError, NotImplementedError) as error:
            if self._has_launched:
                raise
            raise self._cannot_start(error) from None

    def _run_trials(self, batch: Sequence[Sequence[str]]) -> list[_Outcome]:
        """Run a batch of the plugin's trials. One that it proposes twice runs once."""
        self._has_launched, self._failures = True, []
        trials, jobs = [self._plan(overrides) for overrides in batch], []
        for job in {trial.dir: trial for trial in trials if isinstance(trial, Job)}.values():
            if job.dir in self._runner.results:
                continue
            # A finished trial takes no step, but as a job it would still wait in the queue.
            if self._is_submitted and (result := _finished_earlier(job)):
                self._runner.keep(result)
            else:
                jobs.append(job)
        if jobs:
            self._runner.run(jobs, "Trial {}")
        outcomes: list[_Outcome] = []
        for trial in trials:
            if isinstance(trial, UserError):
                outcomes.append(trial)
            elif (result := self._runner.results[trial.dir]).error is not None:
                outcomes.append(RunError(f"{' '.join(result.varied)}: {result.error}"))
            else:
                values = tuple(float(result.metrics[metric]) for metric in self._metrics)
                outcomes.append(values[0] if len(values) == 1 else values)
        self._failures = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
        return outcomes

    def _plan(self, overrides: Sequence[str]) -> Job | UserError:
        """Return a trial's job, or the reason why its values do not go together."""
        # A plugin prints each fixed value again in its own way, which may not be the user's.
        fixed_keys = set(map(key_of, self._plugin.fixed))
        if not (varied := [text for text in overrides if key_of(text) not in fixed_keys]):
            raise UserError(
                f"{self._name} has nothing to search: add a key such as "
                "'optim.lr=interval(1e-4,1e-2)', or hydra.sweeper.params in a YAML file"
            )
        combination = Combination([*self._plugin.fixed, *varied], varied)
        try:
            self._runner.checked_config(combination)
        except UserError as error:
            with silenced(not is_first_task()):
                warn(f"a trial cannot run, and counts as failed: {error}")
            return error
        folder = self._folder / f"trial-{digest_of(redact_urls(sorted(varied)))[:8]}"
        return self._runner.job(combination, folder.location)

    def _review(self, result: JobResult) -> JobResult:
        """Write a trial's row. Raise UserError if it lacks the metric, or loses its score."""
        for metric in self._metrics:
            value = result.number(metric)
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
        self._rows[name] = redact_urls(row)
        if is_first_task():
            lines = [json.dumps(each) + "\n" for each in self._rows.values()]
            self._folder.write(_TRIALS, "".join(lines).encode())
        return result

    def _cannot_start(self, error: BaseException) -> UserError:
        reason = first_line(error.__cause__ or error)
        return UserError(f"{self._name} cannot start ({reason}): check its settings and the sweeps")

    def _gave_up(self, error: Exception) -> Exception:
        """Return the error for a sweeper that has stopped because its trials failed."""
        if error not in self._failures:
            failure = self._failures[-1]
            if all(result.error is not None for result in self._runner.results.values()):
                return type(failure)(f"every trial failed. The last: {failure}")
            reason = first_line(error)
            return RunError(f"{self._name} failed ({reason}) on the trial {failure}")
        message = f"{self._name} stopped at a failed trial, {error}"
        for key in self._settings:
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
            for result in self._runner.results.values()
            if result.error is None and repr(float(result.metrics[metric])) in reported
        ]
        with silenced(not is_first_task()):
            if best:
                print_best("Best", best[0], metric)
            else:
                console.print(text.rstrip())
            console.print(f"The results are in {self._folder / _RESULTS} and {_TRIALS} beside it.")


class _ConfigLoader(ConfigLoaderImpl):
    """Hydra's loader, with which some sweepers compose each trial before they launch it."""

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        quoted = [quote_text(text) for text in sweep_overrides if not is_inside_a_role(text)]
        with own_hydra():
            return super().load_sweep_config(master_config, quoted)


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
