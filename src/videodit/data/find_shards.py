"""Finding the files that one entry of `data.train` names.

Tars and TFRecord files are used where they are. Anything else is listed by `layouts/detect.py`.
"""

import glob
import re
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

from videodit.core.errors import Damaged, UserError
from videodit.core.threads import map_in_threads
from videodit.data.layouts.dataset import Dataset, LayoutOptions, extension
from videodit.data.layouts.detect import find_dataset, loose_data
from videodit.data.layouts.folders import matched_files
from videodit.data.shards.index import SHARD_FORMAT, WITH_CHECKSUMS, ShardIndex, index_name
from videodit.data.shards.store import TFRECORD_SUFFIXES
from videodit.data.shards.tar import OWN_SHARD, shard_name
from videodit.data.shards.tensors import ENCODE_AGAIN
from videodit.files import outputs
from videodit.files.atomic import write_bytes
from videodit.files.checksums import seal, unseal
from videodit.files.paths import exists
from videodit.files.read import File, is_remote, read_if_present
from videodit.files.remote import with_retries
from videodit.media.read import MEDIA_EXTENSIONS

_MAX_NAMES = 1_000_000
_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)")
_COMPRESSED = (".tar.gz", ".tgz", ".tar.xz", ".tar.zst", ".tar.bz2")  # listed so as to be refused
MANIFEST = "encoded.json"
STAGING = ".encoding"
"""The name whose presence marks a folder that `videodit encode` has not finished."""


def find_files(pattern: str, options: LayoutOptions) -> list[File] | Dataset:
    """Return the shards or the loose dataset that a pattern names. Nothing is packed or indexed."""
    names = _expand(pattern)
    if is_remote(pattern):
        listed = map_in_threads(lambda url: _remote_shards(url, pattern), names)
        return [shard for shards in listed for shard in shards]
    paths = [Path(name) for name in names]
    for path in paths:
        outputs.settle(path)
        if (path / STAGING).exists() or (path.is_file() and (path.parent / STAGING).exists()):
            raise UserError(f"`videodit encode` has not finished {path}: run it again")
    shards = [shards_on_disk(path) for path in paths]
    for path, some in zip(paths, shards, strict=True):
        if not (some and path.is_dir()):
            continue
        _check_none_is_missing(some)
        if loose := loose_data(path):
            raise UserError(
                f"{path} holds both {some[0].name} and {loose.name}: name the shards with a "
                "pattern such as '*.tar', or move them away to use the other files"
            )
    if all(shards):
        return [shard for some in shards for shard in some]
    if any(shards):
        raise UserError(f"{pattern} matches both shards and other files: narrow it")
    if len(paths) > 1 and all(extension(p) in MEDIA_EXTENSIONS and p.is_file() for p in paths):
        return matched_files(paths, options)
    datasets = [find_dataset(path, options) for path in paths]
    items = [item for dataset in datasets for item in dataset.items]
    unused = [file for dataset in datasets for file in dataset.unused]
    notes = [note for dataset in datasets for note in dataset.notes]
    unread = [each for dataset in datasets for each in dataset.unread]
    return replace(datasets[0], items=items, unused=unused, notes=[*notes, *unread], unread=unread)


def lists_only_prompts(pattern: str, options: LayoutOptions) -> bool:
    """Return whether a pattern names local text files or tables whose samples have no video."""
    if is_remote(pattern) or Path(pattern).is_dir():
        return False
    try:
        found = find_files(pattern, options)
    except UserError:
        return False  # opening it explains why
    if not isinstance(found, Dataset):
        return False
    usable = [item for item in found.items if not item.problem]
    return bool(usable) and all(item.target is None for item in usable)


def shards_on_disk(path: Path) -> list[File]:
    """Return the shard at `path`, or those directly in that folder except backups such as .tgz."""
    if path.is_dir():
        files = [f for f in sorted(path.iterdir()) if not f.name.lower().endswith(_COMPRESSED)]
    else:
        files = [path]
    return [File.at(file) for file in files if _is_shard(file.name) and file.is_file()]


def _remote_shards(url: str, pattern: str) -> list[File]:
    """Return the shard at `url`, or those that it lists as a folder or a glob."""
    protocol, is_glob = url.partition("://")[0], glob.has_magic(url)

    def listing(store: Any) -> list[File]:
        store.invalidate_cache()
        found = sorted(store.glob(url if is_glob else f"{url.rstrip('/')}/*", detail=True).items())
        files = [(name, info) for name, info in found if info["type"] == "file"]
        return [File.described(f"{protocol}://{name}", info) for name, info in files]

    try:
        if url.startswith("http") or (_is_shard(url.rpartition("/")[2]) and not is_glob):
            shards = [File.at(url)]
        else:
            shards = [file for file in with_retries(url, listing) if _is_shard(file.name)]
    except FileNotFoundError:
        raise _missing(url, pattern) from None
    if not shards:
        raise UserError(
            f"{url} matches no tar or TFRecord file: check the path. Remote data must be in "
            "shards, which `videodit pack` makes"
        )
    if shards[0].sibling("").rstrip("/") == url.rstrip("/"):  # it names the whole folder
        _check_none_is_missing(shards)
    return shards


def _is_shard(name: str) -> bool:
    return name.lower().endswith((".tar", *_COMPRESSED, *TFRECORD_SUFFIXES)) and name[0] != "."


def _check_none_is_missing(shards: list[File]) -> None:
    """Raise UserError if a folder lacks one of the tars that `pack` or `encode` wrote there."""
    numbers = {int(match[1]) for s in shards if (match := re.fullmatch(OWN_SHARD, s.name))}
    sibling = shards[0].sibling

    def has_index(number: int) -> bool:
        return read_if_present(sibling(index_name(shard_name(number)))) is not None

    if not numbers:
        return
    manifest, last = Manifest.load(sibling(MANIFEST)), max(numbers)
    if manifest is None and not has_index(last):  # other tools name their tars so too
        return
    first = ShardIndex.load(sibling(index_name(shard_name(0))))
    count = max(manifest.shards if manifest else 0, first.shards if first else 0, last + 1)
    count += has_index(count)
    if lacking := sorted(set(range(count)) - numbers):
        raise UserError(
            f"{sibling(shard_name(lacking[0]))} is missing: restore it, or to use the other tars "
            f"alone, name them as '{sibling('*.tar')}'"
        )


@dataclass(frozen=True)
class Manifest:
    """The record of which source a folder of encoded tars was made from."""

    source: str
    options: LayoutOptions
    stamp: str
    """A digest of the state of the source's files when they were read."""
    captions: str | None = None
    """A digest of the source's caption files."""
    shards: int = 0

    def save(self, folder: Path) -> None:
        stored = {"format_version": SHARD_FORMAT, **asdict(self)}
        write_bytes(folder / MANIFEST, seal(stored))

    @classmethod
    def load(cls, location: str) -> "Manifest | None":
        if (raw := read_if_present(location)) is None:
            return None
        try:
            stored = unseal(raw, location, WITH_CHECKSUMS)
            del stored["format_version"]
            root = stored["options"].pop("root")
            options = LayoutOptions(root=Path(root) if root else None, **stored.pop("options"))
            return cls(options=options, **stored)
        except (Damaged, KeyError, TypeError):
            raise Damaged.file(location, ENCODE_AGAIN) from None


def _expand(pattern: str) -> list[str]:
    """Expand a pattern's braces and globs into paths, and raise UserError if one has no match.

    URLs are left for their store to look up.
    """
    if exists(pattern):
        return [pattern]
    # The folders that exist are taken as they are written, whatever their names hold.
    ends = [match.end() for match in re.finditer("/", pattern)] if pattern[:1] == "/" else []
    start = pattern[: max((end for end in ends if exists(pattern[:end])), default=0)]
    found: list[str] = []
    for rest in spell_out(pattern.removeprefix(start)):
        matches = [name := start + rest]
        if not (is_remote(name) or exists(name)):
            matches = sorted(glob.glob(glob.escape(start) + rest))  # noqa: PTH207
        if not matches:
            raise _missing(name, pattern)
        found += matches
    return found


def _missing(name: str, pattern: str) -> UserError:
    within = "" if name == pattern else f" (from {pattern})"
    return UserError(f"{name}{within} does not exist: check the path")


def spell_out(pattern: str) -> list[str]:
    """Return the names that a pattern's braces stand for."""
    try:
        # braceexpand builds a range's whole list before it yields the first name.
        if any(abs(int(a) - int(b)) >= _MAX_NAMES for a, b in _RANGE.findall(pattern)):
            raise ValueError(f"it has more than {_MAX_NAMES:,} names")
        names = list(islice(braceexpand(pattern, escape=False), _MAX_NAMES + 1))
        if len(names) > _MAX_NAMES:
            raise ValueError(f"it has more than {_MAX_NAMES:,} names")
    except (ValueError, RecursionError) as error:
        raise UserError(f"{pattern} is not a valid pattern ({error}): check its braces") from None
    return names
