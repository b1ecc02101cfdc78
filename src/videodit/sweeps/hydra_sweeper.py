"""Running a Hydra sweeper plugin, with a Hydra launcher that hands its trials to videodit."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from videodit.config.isolation import own_hydra
from videodit.config.messages import explain_composition
from videodit.config.overrides import SEARCH_PATH, is_inside_a_role, key_of, quote_text
from videodit.core.errors import UserError, first_line
from videodit.core.spec import flatten

Outcome = float | tuple[float, ...] | Exception
"""A trial's value of each optimized metric, or the reason why it has none."""

RunTrials = Callable[[list[list[str]]], list[Outcome]]
"""Runs a batch of trials, each given as the overrides that the sweeper chose for it."""


@dataclass(frozen=True)
class SweeperPlugin:
    """The sweeper that `hydra/sweeper` chose, and what the command line gives it."""

    config: DictConfig
    """The whole config, with its `hydra` section."""
    fixed: list[str]
    """The command's overrides that are the same in every trial."""
    swept: list[str]

    @property
    def name(self) -> str:
        return f"hydra/sweeper={self.config.hydra.runtime.choices['hydra/sweeper']}"

    @property
    def settings(self) -> dict[str, Any]:
        """The keys of `hydra.sweeper`, dotted, with their interpolations unresolved."""
        plain = OmegaConf.to_container(self.config.hydra.sweeper, enum_to_str=True)
        return flatten(cast(dict[str, Any], plain))

    @property
    def is_repeatable(self) -> bool:
        """Whether it proposes the same trials each time that it is given the same results.

        It does if it takes a seed, and starts from nothing. A study with `storage` goes on from
        the trials that it holds, and a seed would only make it propose those again.
        """
        return bool(self._seed_keys()) and not self.settings.get("storage")

    def run(self, run_trials: RunTrials, folder: Path, seed: int) -> None:
        """Let the plugin propose trials until it is done. It writes its own files in `folder`.

        `seed` is used where the plugin has a seed that the user has left unset.
        """
        config = copy.deepcopy(self.config)
        config.hydra.sweep.dir = str(folder)
        config.hydra.launcher = {"_target_": "hydra_plugins.videodit_launcher.BatchLauncher"}
        for key in self._seed_keys():
            if self.is_repeatable and self.settings[key] is None:
                OmegaConf.update(config.hydra.sweeper, key, seed)
        fixed_keys, launched = set(map(key_of, self.fixed)), False

        def without_fixed(batch: Sequence[Sequence[str]]) -> list[Outcome]:
            nonlocal launched
            launched = True
            # A plugin prints each value again in its own way, which may not be the user's.
            return run_trials([[t for t in each if key_of(t) not in fixed_keys] for each in batch])

        with own_hydra():
            loader = _ConfigLoader(GlobalHydra.instance().config_loader().get_search_path())
        try:
            sweeper = Plugins.instance().instantiate_sweeper(
                hydra_context=HydraContext(loader, Callbacks()),
                task_function=without_fixed,
                config=config,
            )
        except (HydraException, OmegaConfBaseException, ImportError) as error:
            raise self._cannot_start(error) from None
        fixed = [quote_text(text) for text in self.fixed if key_of(text) != SEARCH_PATH]
        try:
            sweeper.sweep([*fixed, *self.swept])
        except HydraException as error:
            raise UserError(explain_composition(error)) from None
        except (ValueError, NotImplementedError) as error:
            if launched:
                raise
            raise self._cannot_start(error) from None

    def _cannot_start(self, error: BaseException) -> UserError:
        reason = first_line(error.__cause__ or error)
        return UserError(f"{self.name} cannot start ({reason}): check its settings and the sweeps")

    def _seed_keys(self) -> list[str]:
        """Return keys such as Optuna's `sampler.seed`, but not a `seed` that is being searched."""
        return [
            key
            for key in self.settings
            if key.rpartition(".")[2] in ("seed", "random_seed")
            and not key.startswith(("params.", "parametrization."))
        ]


class _ConfigLoader(ConfigLoaderImpl):
    """Hydra's loader, with which some sweepers compose each trial before they launch it."""

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        quoted = [quote_text(text) for text in sweep_overrides if not is_inside_a_role(text)]
        with own_hydra():
            return super().load_sweep_config(master_config, quoted)
