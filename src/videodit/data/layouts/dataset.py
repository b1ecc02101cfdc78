"""`Dataset`, the list of samples that every layout is read into, and finding the files it names."""

import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from videodit.core.errors import UserError
from videodit.data.shards.index import Skip
from videodit.files.inventory import is_output, is_run
from videodit.files.paths import exists
from videodit.files.read import File
from videodit.media.read import MEDIA_EXTENSIONS

_ON_WINDOWS = re.compile(r"[A-Za-z]:/|//")
_NAMES_TRIED = 200


@dataclass(frozen=True)
class LayoutOptions:
    """The settings for reading a layout, from `data` or from the flags of `videodit pack`."""

    video_column: str | None = None
    caption_column: str | None = None
    root: Path | None = None
    """Where a metadata file's relative paths start."""
    allow_empty_captions: bool = False
    split: Literal["train", "val"] = "train"
    """Which subfolder to take from a dataset that has one for each split."""


@dataclass(frozen=True)
class Slice:
    """A member of another tool's tar, to be copied into ours."""

    file: File
    offset: int
    size: int
    extension: str


Content = Path | Slice


@dataclass(frozen=True)
class Item:
    """One sample as its layout lists it, before any of its files is opened."""

    name: str
    target: Content | None
    """A video, an image or a folder of frames. None for a prompt that is only validated on."""
    caption: str | Path = ""
    extras: Mapping[str, Sequence[Content]] = field(default_factory=dict)
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row's other values, kept as they are."""
    problem: str | None = None
    """The reason to skip it, if the listing already shows one."""
    own: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Settings for it alone: a preview's seed, a TOML's way to cut it, or `inverts_mask`."""


@dataclass(frozen=True)
class Dataset:
    """The samples of a loose dataset, with the name of its layout for messages."""

    layout: str
    items: list[Item]
    has_captions: bool = True
    """False for a layout without captions, in which an empty one is not a mistake."""
    listed: bool = False
    """Whether a metadata file names the samples, so that the column and root options apply."""
    unused: Sequence[Skip] = ()
    """The files beside them that are not samples, each with the reason."""
    notes: Sequence[str] = ()
    """What the user should know of how it was read."""
    unread: Sequence[str] = ()
    """The columns and lists that name pictures of no known kind, each with what to do about it."""


def visible_files(folder: Path) -> list[Path]:
    """List a folder's files recursively, without hidden ones such as LTX-2's `.precomputed`.

    Runs, exports and reports are left out too, and so are the videos of a run in the folder itself.
    """
    found, seen = [], set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        is_ours = is_output(here := Path(parent)) or (here.name == "videos" and is_run(here.parent))
        is_seen = (real := os.path.realpath(parent)) in seen
        seen.add(real)
        if is_seen or (here != folder and is_ours):
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if name[0] != "." and name != "__MACOSX")
        found += [Path(parent, name) for name in files if name[0] != "."]
    return sorted(found)


def nfc(name: str | Path) -> str:
    """Return a name with its accents in one form: macOS and Linux spell them differently."""
    return unicodedata.normalize("NFC", str(name))


def stem_key(path: Path) -> str:
    return nfc(path.with_suffix(""))


def extension(path: Path) -> str:
    return path.suffix[1:].lower()


def is_media(name: str | Path) -> bool:
    """Return whether a name is that of a video or an image."""
    stem, _, kind = str(name).rpartition(".")
    return bool(stem) and kind.lower() in MEDIA_EXTENSIONS


def in_natural_order(paths: Sequence[Path]) -> list[Path]:
    """Sort paths by the numbers in their names, so that 2.png comes before 10.png."""

    def key(path: Path) -> list[int | str]:
        parts = re.split(r"(\d+)", path.name)
        return [int(part) if n % 2 else part for n, part in enumerate(parts)]

    return sorted(paths, key=key)


@dataclass(frozen=True)
class Base:
    """The folder at which a metadata file's relative paths start.

    All rows share it, so that none can resolve to a file of the same name in another folder.
    """

    folder: Path
    windows_depth: int = 1
    """How many leading parts of an absolute Windows path stand for `folder`."""

    def locate(self, written: str) -> Path | None:
        """Return the file that a path stands for, or None. Both Unicode normal forms are tried."""
        name = as_posix(written)
        if _ON_WINDOWS.match(name) and not exists(name):
            name = "/".join(_parts(name)[self.windows_depth :])
        spellings = [
            name,
            written.strip(),
            *(unicodedata.normalize(f, name) for f in ("NFC", "NFD")),
        ]
        return next(
            (self.folder / s for s in spellings if s and exists(str(self.folder / s))), None
        )

    def not_found(self, written: str) -> str:
        return (
            f"{as_posix(written)} is not found from {self.folder} (if paths start elsewhere, set "
            "data.root, or --root for `videodit pack`)"
        )


def as_posix(written: str) -> str:
    return re.sub(r"^(\./)+", "", written.strip().replace("\\", "/"))


def choose_base(names: Sequence[str], folders: Sequence[Path], root: Path | None = None) -> Base:
    """Return the first of `folders` under which most of the names exist. A `root` replaces them."""
    if root is not None and not root.is_dir():
        raise UserError(f"the root {root} is not a folder: check the path")
    names = names[:_NAMES_TRIED]
    deepest = max((len(_parts(n)) for n in map(as_posix, names) if _ON_WINDOWS.match(n)), default=2)
    bases = [
        Base(f, depth) for depth in range(1, max(2, deepest)) for f in ([root] if root else folders)
    ]
    return max(bases, key=lambda base: sum(base.locate(name) is not None for name in names))


def _parts(name: str) -> list[str]:
    return [part for part in name.split("/") if part]
