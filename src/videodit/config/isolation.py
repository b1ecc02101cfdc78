"""Using Hydra without its global state, which a notebook or a `@hydra.main` may have set up."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.version import VersionBase

_IN_WHEEL = Path(__file__).with_name("hydra")
CONFIG_DIR = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[3] / "configs" / "hydra"

_SET_BY_INITIALIZE = (GlobalHydra, JobRuntime, VersionBase)
_in_use = threading.RLock()


@contextmanager
def own_hydra() -> Iterator[None]:
    """Have Hydra read videodit's configs inside the block, and restore its state afterwards."""
    with _in_use:
        instances = Singleton._instances
        before = {kind: instances.pop(kind) for kind in _SET_BY_INITIALIZE if kind in instances}
        try:
            with hydra.initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
                yield
        finally:
            for kind in _SET_BY_INITIALIZE:
                instances.pop(kind, None)
            instances.update(before.items())
