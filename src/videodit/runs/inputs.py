"""Knowing a run's base model, adapters and training files by their contents, wherever they move.

A record keeps, for each path among its training keys, a digest of each file there. Its data is
known by `data_fingerprint`, and `RUN/data.json` lists the files only so that errors can name them.
"""

import glob
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from videodit.config.identity import training_keys
from videodit.config.specs import Config
from videodit.core.errors import UserError
from videodit.data.source import Source
from videodit.files import paths
from videodit.files.atomic import read_range
from videodit.files.checksums import checksum_of, digest_of
from videodit.files.store import Store
from videodit.runs.record import Record
from videodit.runs.weights import find_reader

Digests = dict[str, str]
"""A digest for each file at a path, by its name there."""

_WEIGHTS = (".safetensors", ".pth", ".pt")
# A larger file is sampled evenly, so that a start does not read a 14B model twice.
_SAMPLES, _SAMPLE_BYTES = 256, 2**16

_LIST = "data.json"
_MOST_FILES = 100_000
"""Listing a larger dataset would read too many of its indexes."""
_MOST_NAMED = 5


def inputs_of(keys: Mapping[str, Any], before: Record | None) -> dict[str, Digests]:
    """Return `Record.inputs` for a launch: the recorded digests, and those of any new path."""
    inputs = dict(before.inputs) if before else {}
    for key, slot, path in _paths(keys):
        if slot not in inputs and not (before and _is_read_once(key)):  # it may have changed since
            inputs[slot] = digests_at(key, path)
    return inputs


def changed_inputs(config: Config, before: Record) -> Iterator[tuple[str, Path]]:
    """Yield each file that the run still reads and that has changed in place, with its key."""
    is_whole = not config.trainable.lora and len(config.method.roles()) == 1
    saved = config.model.trained_experts() if is_whole else []  # a checkpoint has these weights
    unread = [f"model.{expert}" for expert in saved]
    if set(saved) == set(config.model.experts()):
        unread.append("adapter.merge")
    for key, slot, path in _paths(training_keys(config)):
        if slot in before.inputs and not (_is_read_once(key) or key in unread):
            for name in _differing(before.inputs[slot], digests_at(key, path)):
                if not (name.partition("/")[0] in saved and name.endswith(_WEIGHTS)):
                    yield key, Path(path, name)


def has_only_moved(key: str, now: Any, before: Record, run: Store) -> bool:
    """Return whether a training key's new value names what its old one did.

    `run` is where the record's run is now.
    """
    was = before.training_keys.get(key)
    if paths.with_paths(was, lambda _: "/") != paths.with_paths(now, lambda _: "/"):
        return False
    pairs = list(zip(_paths({key: was}), paths.paths_in(now), strict=False))
    return bool(pairs) and all(
        old == new or _is_same(key, before.inputs.get(slot), old, new, moved(old, before, run))
        for (_, slot, old), new in pairs
    )


def moved(path: str, record: Record, run: Store) -> str:
    """Return where a recorded path is now, if it has moved together with the run's folder."""
    old = record.folder or ""
    is_on_disk = all(place.startswith("/") for place in (path, old, run.location))
    return paths.rebased(path, old, run.location) if is_on_disk else path


def relocated(record: Record, run: Store) -> Record:
    """Return a record whose config names the new place of each file that moved with its run."""

    def find(path: str) -> str:
        new = moved(path, record, run)
        return new if not _is_there(path) and _is_there(new) else path

    return replace(record, config=paths.with_paths(record.config, find))


def _is_there(pattern: str) -> bool:
    has_magic = glob.has_magic(Path(pattern).name) or "{" in Path(pattern).name
    return paths.exists(pattern) or (has_magic and paths.exists(str(Path(pattern).parent)))


def _is_same(key: str, known: Digests | None, old: str, new: str, with_project: str) -> bool:
    if _is_read_once(key) and new == with_project:
        return True
    if not known and not paths.exists(old):  # there is nothing to compare with
        return True
    known, found = known or digests_at(key, old), digests_at(key, new)
    # A copy may leave parts out, such as the encoders of a run on encoded data.
    weights = {name for name in known if not name.endswith(".json")} or known.keys()
    return bool(weights & found.keys()) and not _differing(known, found)


def _is_read_once(key: str) -> bool:
    """Return whether the key names weights that a run no longer needs once it has saved."""
    return key.endswith("init_from")


def _differing(known: Digests, found: Digests) -> list[str]:
    return [name for name, digest in known.items() if found.get(name, digest) != digest]


def _paths(keys: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Yield each path among the training keys, with its key and its name in `Record.inputs`."""
    for key, value in keys.items():
        if not key.startswith("data."):
            for number, path in enumerate(paths.paths_in(value)):
                yield key, f"{key}[{number}]", path


def digests_at(key: str, path: str) -> Digests:
    """Digest the weights and configs at the path that a setting names."""
    if _is_read_once(key) and "adapter." not in key:
        # The record of a run, a checkpoint or an export has its files' checksums.
        with suppress(UserError):
            if reader := find_reader(path, ema=False, to_train=True):
                record = reader.record
                sums = sorted(item for item in record.files.items() if item[0].endswith(_WEIGHTS))
                return {"": digest_of(record.step, record.data_fingerprint, sums or record.scores)}
        return {}
    if (root := Path(path)).is_file():
        return {"": _of_file(root)}
    found = [*root.glob("[!.]*"), *root.glob("[!.]*/[!.]*")] if paths.exists(path) else []
    files = (f for f in found if (f.suffix in _WEIGHTS or f.name == "config.json") and f.is_file())
    return {file.relative_to(root).as_posix(): _of_file(file) for file in sorted(files)}


def _of_file(file: Path) -> str:
    status = file.stat()
    return _sampled(file, status.st_size, (status.st_ino, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(1024)
def _sampled(file: Path, size: int, stamp: tuple[int, ...]) -> str:
    """Read a file once for each `stamp`. Every file and card of an export names its base."""
    starts = range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES))
    samples = [checksum_of(read_range(file, at, at + _SAMPLE_BYTES)) for at in starts]
    return digest_of(size, samples)


# The list of training files


def keep_list(run: Store, sources: Sequence[Source]) -> None:
    """Store each file's name and digests, unless the run has the list of this data already."""
    fingerprint = [source.stats.fingerprint for source in sources]
    if _listed(run, fingerprint) is None and (files := _files(sources)):
        run.write(_LIST, json.dumps({"fingerprint": fingerprint, "files": files}).encode())


def changed_files(run: Store, fingerprint: list[str], sources: Sequence[Source]) -> list[str]:
    """Return a line for each kind of change since the run's data had this fingerprint."""
    if not (was := _listed(run, fingerprint)) or not (now := _files(sources)):
        return []
    both = was.keys() & now.keys()
    kinds = {
        "changed": [name for name in both if was[name][0] != now[name][0]],
        "recaptioned": [name for name in both if was[name][1] != now[name][1]],
        "added": now.keys() - both,
        "removed": was.keys() - both,
    }
    lines = []
    for kind, names in kinds.items():
        if names:
            more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
            lines.append(f"  {kind}: {', '.join(sorted(names)[:_MOST_NAMED])}{more}")
    return lines


def _files(sources: Sequence[Source]) -> dict[str, tuple[str, str]]:
    if sum(source.stats.files for source in sources) > _MOST_FILES:
        return {}
    return {
        f"{name} (source {number})" if number > 1 else name: digests
        for number, source in enumerate(sources, start=1)
        for name, digests in source.files().items()
    }


def _listed(run: Store, fingerprint: list[str]) -> dict[str, list[str]] | None:
    with suppress(ValueError, LookupError, TypeError):  # missing or damaged: it only adds names
        if (stored := json.loads(run.read(_LIST) or b""))["fingerprint"] == fingerprint:
            return stored["files"]
    return None
