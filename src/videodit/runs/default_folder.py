"""Finding the folder under `runs/` that a command without `run.dir` trains in.

A new folder is named by a digest of its settings. Defaults change and projects move, so a run that
has begun is found by its record.
"""

import glob
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from videodit.config.identity import BATCH, default_name, folder_keys, folder_keys_of
from videodit.config.specs import Config
from videodit.core.console import console
from videodit.core.errors import UserError
from videodit.files import paths
from videodit.files.store import Store
from videodit.runs.folder import RunFolder
from videodit.runs.inputs import moved
from videodit.runs.record import Record
from videodit.runs.settings import (
    as_override,
    command,
    differing_keys,
    kept_settings,
    recorded_choices,
)


def run_dir(config: Config) -> Path | str:
    """Return `run.dir`, or else the default folder of the run that this command began or begins."""
    if config.run.dir is not None:
        return config.run.dir
    name = default_name(config)
    found = {
        own: record
        for own, folder in _named_like(name)
        if (record := _record_in(folder)) and not _differences(config, record, folder)
    }
    own = Path(paths.absolute("runs"), name)
    if len(found) < 2:
        return next(iter(found), own)

    # One of them has spelled out today's default, where another keeps an earlier one.
    keys = [record.training_keys for record in found.values()]
    contested = {key for a in keys for b in keys for key in a if a[key] != b.get(key)}
    fitting = [
        folder
        for folder, record in found.items()
        if not (recorded_choices(record) and contested & (config.given ^ set(record.given)))
    ]
    if own in (fitting or found) and all(recorded_choices(each) for each in found.values()):
        return own
    if len(fitting) == 1:
        return fitting[0]
    commands = [f"  {command(config, f'run.dir={folder}')}" for folder in fitting or found]
    raise UserError("\n".join(["this command fits several runs. Choose one:", *commands]))


def stages_dir(name: str, configs_in: Callable[[Path], Mapping[str, Config]]) -> Path:
    """Return the default folder of a command that trains several stages, each in a subfolder.

    `name` is that of a new one, and `configs_in` gives the stages' configs under any such folder.
    """
    own = Path(paths.absolute("runs"), name)
    for _, root in () if own.exists() else _named_like(name):
        configs, alias = configs_in(root), root / f".also-{name}"
        begun = {stage: record for stage in configs if (record := _record_in(root / stage))}
        if any(_differences(configs[stage], r, root / stage) for stage, r in begun.items()):
            continue
        # Or else the name differs because a stage does, which has no record yet.
        is_renamed = any(
            not recorded_choices(record) or record.folder != str(root / stage)
            for stage, record in begun.items()
        )
        if is_renamed or alias.exists() or begun.keys() == configs.keys():
            with suppress(OSError):  # the next checkpoint will show neither reason
                alias.touch()
            return root
    return own


def refuse_renamed_search(folder: Path, example: Config, swept: Collection[str]) -> None:
    """Raise UserError if a new search's trials may have begun in a folder of another name."""
    for _, other in () if folder.exists() else _named_like(folder.name):
        for trial in sorted(other.glob("*/")):
            record = _record_in(trial)
            if record and (not recorded_choices(record) or record.folder != str(trial)):
                if _differences(example, record, trial).keys() <= set(swept):
                    raise UserError(
                        f"{other} holds a search with these settings: add run.dir={other} to "
                        f"continue it, or run.dir={folder} to begin another"
                    )
                break


def note_nearest_run(config: Config) -> None:
    """Print the folder of an earlier release's run that differs from a new one in few settings."""
    found = [
        (folder, _differences(config, record, folder))
        for _, folder in _named_like(default_name(config))
        if (record := _record_in(folder)) and not recorded_choices(record)
    ]
    if near := [each for each in found if 0 < len(each[1]) <= 3]:
        folder, values = min(near, key=lambda each: len(each[1]))
        listed = " ".join(as_override(*each) for each in values.items())
        console.print(f"This is a new run. The one in {folder} has {listed}")


def _differences(config: Config, record: Record, folder: Path) -> dict[str, Any]:
    """Return the record's value of each setting that makes it the run of another command."""
    now, kept = folder_keys(config), kept_settings(config, record)
    was_open = record.batch_was_default and "backend" in record.config["strategy"]
    is_open = was_open and isinstance(now[BATCH], str)
    was = folder_keys_of(record.config, record.training_keys[BATCH], per_rank=is_open)
    with_project = paths.with_paths(was, lambda path: moved(path, record, Store.at(folder)))
    # The record has what the data made of an `auto`, which the launch checks once that is open.
    decided = {k for k in config.given if now.get(k) == "auto" and isinstance(was.get(k), int)}
    if not recorded_choices(record) and was["data.caption_column"] is None:
        decided.add("data.caption_column")  # it may have been guessed, and must now be given
    return {
        key: was.get(key)
        for key in differing_keys(config, was, now)
        if key not in {*kept, *decided}
        and not _has_same_places(now.get(key), was.get(key), with_project.get(key))
    }


def _has_same_places(now: Any, was: Any, with_project: Any) -> bool:
    """Return whether a value is the recorded one, each path in its old place or its new one."""
    if paths.with_paths(now, lambda _: "/") != paths.with_paths(was, lambda _: "/"):
        return False
    places = zip(*map(paths.paths_in, (now, was, with_project)), strict=True)
    return all(path in allowed for path, *allowed in places)


def _named_like(name: str) -> Iterator[tuple[Path, Path]]:
    """Yield each folder whose name differs in its digest: without any sweep's label, and whole."""
    prefix = name.rpartition("-")[0]
    for folder in sorted(Path(paths.absolute("runs")).glob(f"{glob.escape(prefix)}-*/")):
        if match := re.fullmatch(rf"({re.escape(prefix)}-[0-9a-f]{{8}})(-\D.*)?", folder.name):
            yield folder.with_name(match[1]), folder


def _record_in(folder: Path) -> Record | None:
    with suppress(UserError, OSError):  # another's run, or a later release's, must not stop this
        return RunFolder(folder).newest_record()
    return None
