"""`Dataset`, the list of samples that every layout is read into, and rules for file names."""

import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from videodit.core.inventory import is_output, is_run
from videodit.data.files import File
from videodit.data.shards.index import Skip
from videodit.media.read import MEDIA_EXTENSIONS

EXTRA_ROLES = ("source", "control", "mask", "reference", "audio", "reference_audio", "audio_mask")
"""The roles of the extra files that a sample may have beside its target. Each can hold several."""
INVERTED_MASK = "video_mask"
"""The LTX-2 trainer's column, whose white is what the model is given, and so has no loss."""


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
    """The columns and lists that name pictures in no known role, each with what to do about it."""


def visible_files(folder: Path) -> list[Path]:
    """List a folder's files recursively, without hidden ones such as LTX-2's `.precomputed`.

    Runs, exports and reports are left out too, and so are the videos of a run in the folder itself.
    """
    found, seen = [], set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        is_seen = (real := os.path.realpath(parent)) in seen
        seen.add(real)
        if is_seen or (Path(parent) != folder and _is_ours(Path(parent))):
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if name[0] != "." and name != "__MACOSX")
        found += [Path(parent, name) for name in files if name[0] != "."]
    return sorted(found)


def _is_ours(folder: Path) -> bool:
    return is_output(folder) or (folder.name == "videos" and is_run(folder.parent))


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


def printable(name: str | Path) -> str:
    """Return a name with the characters that are not valid Unicode replaced."""
    return str(name).encode(errors="replace").decode()


def in_natural_order(paths: Sequence[Path]) -> list[Path]:
    """Sort paths by the numbers in their names, so that 2.png comes before 10.png."""

    def key(path: Path) -> list[int | str]:
        parts = re.split(r"(\d+)", path.name)
        return [int(part) if n % 2 else part for n, part in enumerate(parts)]

    return sorted(paths, key=key)
