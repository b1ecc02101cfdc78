"""Finding the files that one entry of `data.train` names.

Tars and TFRecord files are used where they are. Anything else is listed by `layouts/detect.py`.
"""

import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from videodit.core.errors import Damaged, UserError
from videodit.core.threads import map_in_threads
from videodit.data.layouts.dataset import Dataset, LayoutOptions, extension
from videodit.data.layouts.detect import find_dataset, loose_data
from videodit.data.layouts.folders import matched_files
from videodit.data.shards.index import SHARD_FORMAT, WITH_CHECKSUMS, ShardIndex, index_name
from videodit.data.shards.store import remote_shards, shards_on_disk
from videodit.data.shards.tar import OWN_SHARD, shard_name
from videodit.data.shards.tensors import ENCODE_AGAIN
from videodit.data.spec import expand, missing
from videodit.files import outputs
from videodit.files.atomic import write_bytes
from videodit.files.checksums import seal, unseal
from videodit.files.read import File, is_remote, read_if_present
from videodit.media.read import MEDIA_EXTENSIONS

MANIFEST = "encoded.json"
STAGING = ".encoding"
"""The name whose presence marks a folder that `videodit encode` has not finished."""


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


def find_files(pattern: str, options: LayoutOptions) -> list[File] | Dataset:
    """Return the shards or the loose dataset that a pattern names. Nothing is packed or indexed."""
    names = expand(pattern)
    if is_remote(pattern):
        listed = map_in_threads(lambda url: _remote(url, pattern), names)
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


def _remote(url: str, pattern: str) -> list[File]:
    try:
        shards = remote_shards(url)
    except FileNotFoundError:
        raise missing(url, pattern) from None
    if not shards:
        raise UserError(
            f"{url} matches no tar or TFRecord file: check the path. Remote data must be in "
            "shards, which `videodit pack` makes"
        )
    if shards[0].sibling("").rstrip("/") == url.rstrip("/"):  # it names the whole folder
        _check_none_is_missing(shards)
    return shards


def _check_none_is_missing(shards: list[File]) -> None:
    """Raise UserError if a folder lacks one of the tars that `pack` or `encode` wrote there."""
    numbers = {int(match[1]) for s in shards if (match := re.fullmatch(OWN_SHARD, s.name))}
    sibling = shards[0].sibling

    def index_of(number: int) -> bytes | None:
        return read_if_present(sibling(index_name(shard_name(number))))

    if not numbers:
        return
    manifest, last = Manifest.load(sibling(MANIFEST)), max(numbers)
    if manifest is None and index_of(last) is None:  # other tools name their tars so too
        return
    first = ShardIndex.loads(index_of(0), sibling(index_name(shard_name(0))))
    count = max(manifest.shards if manifest else 0, first.shards if first else 0, last + 1)
    count += index_of(count) is not None
    if lacking := sorted(set(range(count)) - numbers):
        raise UserError(
            f"{sibling(shard_name(lacking[0]))} is missing: restore it, or to use the other tars "
            f"alone, name them as '{sibling('*.tar')}'"
        )
