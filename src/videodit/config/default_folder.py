"""Finding a default folder under `runs/`, also after the whole project has moved.

Its name ends in a digest of settings that hold absolute paths, so a move changes the name that a
command asks for. A folder's `config.yaml` shows where the project was, and the digest proves it.
"""

import glob
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

import yaml

from videodit.core.inventory import RUN_CONFIG
from videodit.core.paths import absolute, exists, paths_in

Move = Callable[[str], str]


def default_folder(name_under: Callable[[Move], str], paths: Sequence[str]) -> Path:
    """Return the folder of the settings that have these `paths`.

    `name_under` gives its name, had each of the paths been moved by the function that it is given.
    """
    runs, name = Path(absolute("runs")), name_under(lambda path: path)
    # The jobs of a sweep add a label to the name that they share.
    others = sorted(runs.glob(f"{glob.escape(name.rpartition('-')[0])}-*/")) if paths else []
    if any(folder.name.startswith(name) for folder in others):
        return runs / name
    for folder in others:
        own = folder.name[: len(name)]
        earlier = (name_under(move) for move in _moves_back(folder, paths))
        if _alias(folder, name).exists() or any(
            each == own or _alias(folder, each).exists() for each in earlier
        ):
            with suppress(OSError):  # resuming rewrites config.yaml, and with it the evidence
                _alias(folder, name).touch()
            return runs / own
    return runs / name


def _alias(folder: Path, name: str) -> Path:
    return folder / f".also-{name}"


def _moves_back(folder: Path, paths: Sequence[str]) -> Iterator[Move]:
    """Yield each move of the working folder, or of a parent, that could lead to its old paths."""
    found = set()
    for new, old in product(map(Path, paths), map(Path, _recorded_paths(folder) - set(paths))):
        here, there = new, old
        while here.name and here.name == there.name:
            here, there = here.parent, there.parent
            # Otherwise the run was made here, on other files of the same name that are still there.
            is_elsewhere = not exists(str(old)) or exists(_moved(here, there, str(folder)))
            if folder.is_relative_to(here) and is_elsewhere:
                found.add((here, there))
    return (partial(_moved, *pair) for pair in sorted(found))


def _moved(here: Path, there: Path, path: str) -> str:
    return str(there / Path(path).relative_to(here)) if Path(path).is_relative_to(here) else path


def _recorded_paths(folder: Path) -> set[str]:
    paths: set[str] = set()
    for file in [folder / RUN_CONFIG, *folder.glob(f"*/{RUN_CONFIG}")]:  # or those of its stages
        with suppress(OSError, yaml.YAMLError):
            paths.update(paths_in(yaml.safe_load(file.read_bytes())))
    return paths
