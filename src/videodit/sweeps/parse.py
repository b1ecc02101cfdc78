"""Reading a `-m` command: the values that it sweeps, its Hydra launcher and its Hydra sweeper."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from videodit.config.compose import composed_settings
from videodit.config.isolation import own_hydra
from videodit.config.messages import explain_composition, unsupported_launcher
from videodit.config.overrides import is_for_hydra, is_inside_a_role, key_of, quote_text
from videodit.core.errors import UserError
from videodit.core.imports import require
from videodit.core.limits import MAX_SWEEP_RUNS
from videodit.core.spec import flatten

_CLUSTERS = {"BasicLauncher": None, "SlurmLauncher": "slurm", "LocalLauncher": "local"}


@dataclass(frozen=True)
class Combination:
    """One job of a sweep, with a single value for each key."""

    overrides: list[str]
    varied: list[str]
    """The overrides that differ between the jobs."""

    def blame(self, error: UserError) -> UserError:
        """Return the error with this job's values in front of its message."""
        return UserError(f"{' '.join(self.varied)}: {error}".lstrip(": "))


@dataclass(frozen=True)
class Submitit:
    """The settings of Hydra's submitit launcher."""

    cluster: str
    settings: dict[str, Any]
    """The keys of `hydra.launcher`. `submitit_folder` is empty unless the user gave one."""

    def rank_counts(self) -> list[str]:
        """Return overrides for the ranks that a job will have, which a login node cannot detect."""
        devices = self.settings["tasks_per_node"]
        if self.cluster == "local" and devices > 1:
            raise UserError("submitit_local does not number its tasks: use trainer.devices instead")
        if devices == 1:
            devices = self.settings["gpus_per_node"] or self.settings.get("gpus_per_task") or 1
        counts = {"trainer.devices": devices, "trainer.num_nodes": self.settings["nodes"]}
        return [f"{key}={count}" for key, count in counts.items() if count > 1]


@dataclass(frozen=True)
class SweeperPlugin:
    """The sweeper that `hydra/sweeper` chose, and what the command line gives it."""

    config: DictConfig
    """The whole config, with its `hydra` section."""
    fixed: list[str]
    """The command's overrides that are the same in every trial."""
    swept: list[str]


@dataclass(frozen=True)
class Sweep:
    """What a `-m` command asks for, on its command line and in the YAML files that it chooses."""

    overrides: list[str]
    """`hydra.sweeper.params` and then the command's own overrides, without Hydra's settings."""
    launcher: Submitit | None
    """None if the jobs run here, one after another."""
    plugin: SweeperPlugin | None
    """None if every combination runs."""


def read_sweep(overrides: Sequence[str]) -> Sweep:
    """Split a `-m` command into its jobs' overrides, its launcher and its sweeper."""
    for_jobs = [text for text in overrides if not is_for_hydra(text)]
    choices = [text for text in overrides if key_of(text).startswith("hydra/")]
    settings = [text for text in overrides if is_for_hydra(text) and text not in choices]
    first = first_combination(for_jobs)
    # Which settings are allowed depends on the plugins, which a YAML file may choose.
    with _explained():
        try:
            config = _compose(first.overrides + choices)
        except HydraException:
            try:
                composed_settings(first.overrides)  # which explains a job's own mistake better
            except UserError as error:
                raise first.blame(error) from None
            raise
    for text in [*choices, *settings]:
        _check_has_effect(key_of(text), config)
    keys = list(flatten(_plain(config.hydra, resolve=False), "hydra."))
    with _explained(keys):
        if settings:
            config = _compose(first.overrides + choices + settings)
        params = [
            f"{key}={'null' if value is None else value}"
            for key, value in (config.hydra.sweeper.get("params") or {}).items()
            if not isinstance(value, DictConfig)  # a plugin's own, nested form
        ]
        launcher = None
        if (cluster := _cluster(config)) is not None:
            require("submitit", extra="submitit", needed_for=f"hydra/launcher=submitit_{cluster}")
            own = config.hydra.launcher
            config.hydra.job.name = "videodit"  # the default of the launcher's `name`
            if _plain(own, resolve=False)["submitit_folder"] == "${hydra.sweep.dir}/.submitit/%j":
                own.submitit_folder = ""
            values = _plain(own, resolve=True)
            unused = ("_target_", "max_num_timeout")
            launcher = Submitit(cluster, {key: v for key, v in values.items() if key not in unused})
    if not _has_sweeper_plugin(config):
        return Sweep([*params, *for_jobs], launcher, None)
    swept = swept_overrides(for_jobs)
    fixed = [text for text in _last_of_each_key(for_jobs) if text not in swept]
    return Sweep([*params, *for_jobs], launcher, SweeperPlugin(config, fixed, swept))


def combinations(overrides: Sequence[str]) -> list[Combination]:
    """Return every choice among the swept values, with the last key changing fastest."""
    for text in overrides:
        if _parse(text).is_interval_sweep():
            raise UserError(
                f"{text} has no list of values: use a,b,c or range(a,b,step), or search it with "
                "hydra/sweeper=optuna"
            )
    if math.prod(len(_values(text)) for text in _last_of_each_key(overrides)) > MAX_SWEEP_RUNS:
        raise UserError(
            f"{' '.join(swept_overrides(overrides))[:200]} makes over {MAX_SWEEP_RUNS:,} runs: "
            "give fewer values, or search them with hydra/sweeper=optuna"
        )
    return list(_product(overrides))


def first_combination(overrides: Sequence[str]) -> Combination:
    """Return the job with the first value of each list, and the middle of each interval."""
    return next(_product(overrides))


def swept_overrides(overrides: Sequence[str]) -> list[str]:
    """Return the overrides that give a list, a range or an interval in place of one value."""
    return [text for text in _last_of_each_key(overrides) if _parse(text).is_sweep_override()]


def _product(overrides: Sequence[str]) -> Iterator[Combination]:
    choices = [_values(text) for text in _last_of_each_key(overrides)]
    varies = [len(values) > 1 for values in choices]
    for chosen in itertools.product(*choices):
        yield Combination(list(chosen), list(itertools.compress(chosen, varies)))


def _last_of_each_key(overrides: Sequence[str]) -> list[str]:
    return list({text.partition("=")[0]: text for text in overrides}.values())


def _values(text: str) -> list[str]:
    """Return one override for each value that `text` sweeps, up to one more than may run."""
    key, parsed = text.partition("=")[0], _parse(text)
    if not parsed.is_sweep_override():
        return [text]
    if isinstance(interval := parsed.value(), IntervalSweep):
        total = cast(float, interval.start) + cast(float, interval.end)
        return [f"{key}={total // 2 if isinstance(total, int) else total / 2}"]
    if isinstance(span := parsed.value(), RangeSweep):
        if not span.step:
            raise UserError(f"{text} has a step of 0: give another")
        # Hydra would list every value to shuffle them.
        length = cast(float, span.stop) - cast(float, span.start)
        span.shuffle &= length / span.step <= MAX_SWEEP_RUNS
    with own_hydra(), _explained():
        parsed.config_loader = GlobalHydra.instance().config_loader()  # for glob(*)
        first = itertools.islice(parsed.sweep_string_iterator(), MAX_SWEEP_RUNS + 1)
        values = list(dict.fromkeys(f"{key}={value}" for value in first))
    if not values:
        raise UserError(f"{text} has no values: give at least one")
    return values


def _parse(text: str) -> Override:
    """Parse an override. A path or a prompt sweeps only through `choice(...)`."""
    is_choice = text.partition("=")[2].startswith("choice(")
    with _explained():
        return OverridesParser.create().parse_override(text if is_choice else quote_text(text))


def _compose(overrides: list[str]) -> DictConfig:
    quoted = [quote_text(text) for text in overrides if not is_inside_a_role(text)]
    with own_hydra():
        return hydra.compose("train", quoted, return_hydra_config=True)


def _check_has_effect(key: str, config: DictConfig) -> None:
    """Raise UserError for a setting of Hydra's that this launcher and sweeper would ignore."""
    if key.startswith(("hydra/launcher", "hydra/sweeper", "hydra.sweeper.params")):
        return
    if key.startswith("hydra.sweeper."):
        if not _has_sweeper_plugin(config):
            raise UserError(f"{key} needs a sweeper plugin: add hydra/sweeper=optuna")
    elif not key.startswith("hydra.launcher."):
        raise UserError(f"{key} is not used: run.dir sets the folder that holds a sweep")
    elif _cluster(config) is None:
        raise UserError(f"{key} needs a launcher: add hydra/launcher=submitit_slurm")
    elif key == "hydra.launcher.max_num_timeout":
        raise UserError(f"{key} is not needed, since a job always requeues itself: remove it")


def _has_sweeper_plugin(config: DictConfig) -> bool:
    return not config.hydra.sweeper._target_.endswith(".BasicSweeper")


def _cluster(config: DictConfig) -> str | None:
    """Return submitit's name for where the jobs run, or None if they run in this process."""
    class_name = config.hydra.launcher._target_.rpartition(".")[2]
    if class_name not in _CLUSTERS:
        raise UserError(unsupported_launcher(config.hydra.runtime.choices["hydra/launcher"]))
    return _CLUSTERS[class_name]


def _plain(node: DictConfig, resolve: bool) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(node, resolve=resolve))


@contextmanager
def _explained(known_keys: Sequence[str] = ()) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(explain_composition(error, lambda: known_keys)) from None
