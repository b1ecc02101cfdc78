"""Using Hydra without its global state, which a notebook or a `@hydra.main` may have set up."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import hydra
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.plugins.config_source import ConfigResult
from hydra.version import VersionBase
from omegaconf import OmegaConf

from videodit.config.targets import CONFIG_DIR
from videodit.config.yaml_files import choice_file, read_choice

_SET_BY_INITIALIZE = (GlobalHydra, JobRuntime, VersionBase)
_in_use = threading.RLock()


class _Folder(FileConfigSource):
    """A folder on Hydra's search path, whose files `read_choice` reads."""

    def is_config(self, config_path: str) -> bool:
        return choice_file(Path(self.path), config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        if (file := choice_file(Path(self.path), config_path)) is None:
            return super().load_config(config_path)  # which raises Hydra's own error
        content, package = read_choice(file, config_path.partition("/")[0])
        header = {"package": package}
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(content), header)


@contextmanager
def own_hydra() -> Iterator[None]:
    """Have Hydra read videodit's configs inside the block, and restore its state afterwards."""
    with _in_use:
        Plugins.instance()  # registers Hydra's own sources, the first time
        instances, registry = Singleton._instances, SourcesRegistry.instance()
        before = {kind: instances.pop(kind) for kind in _SET_BY_INITIALIZE if kind in instances}
        sources, registry.types = registry.types, registry.types | {"file": _Folder}
        try:
            with hydra.initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
                yield
        finally:
            registry.types = sources
            for kind in _SET_BY_INITIALIZE:
                instances.pop(kind, None)
            instances.update(before.items())
