"""What every layout is read into."""

import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from videodit.data.files import File

EXTRA_ROLES = ("source", "control", "mask", "reference", "audio", "reference_audio", "audio_mask")
"""The files that a sample may have beside its target. Each role can hold several."""


@dataclass(frozen=True)
class LayoutOptions:
    video_column: str | None = None
    caption_column: str | None = None
    root: Path | None = None
    """Where a metadata file's relative paths start."""
    allow_empty_captions: bool = False
    split: Literal["train", "val"] = "train"
    """Which subfolder to take from a dataset that has one for each split."""


@dataclass(frozen=True)
class Slice:
    """A member of somebody else's tar."""

    file: File
    offset: int
    size: int
    extension: str


Content = Path | Slice


@dataclass(frozen=True)
class Item:
    name: str
    target: Content | None
    """A video, an image or a folder of frames. None for a prompt that is only validated on."""
    caption: str | Path = ""
    extras: Mapping[str, Sequence[Content]] = field(default_factory=dict)
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row's other values, kept as they are."""
    problem: str | None = None


@dataclass(frozen=True)
class Dataset:
    layout: str
    items: list[Item]
    has_captions: bool = True
    """False where the layout itself has none, so that an empty one is no mistake."""
    listed: bool = False
    """Whether a metadata file names the samples, so that the column and root options apply."""


def visible_files(folder: Path) -> list[Path]:
    """Hidden names are not data: `._clip.mp4`, `.DS_Store`, LTX-2's `.precomputed`."""
    found, seen = [], set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        first_visit = (real := os.path.realpath(parent)) not in seen
        seen.add(real)
        folders[:] = sorted(n for n in folders if first_visit and n[0] != "." and n != "__MACOSX")
        found += [Path(parent, name) for name in files if first_visit and name[0] != "."]
    return sorted(found)


def stem_key(path: Path) -> str:
    """macOS and Linux spell accented names in different Unicode normal forms."""
    return unicodedata.normalize("NFC", str(path.with_suffix("")))


def extension(path: Path) -> str:
    return path.suffix[1:].lower()


def printable(name: str | Path) -> str:
    """A file name need not be valid Unicode."""
    return str(name).encode(errors="replace").decode()


def in_natural_order(paths: Sequence[Path]) -> list[Path]:
    """2.png before 10.png."""

    def key(path: Path) -> list[int | str]:
        parts = re.split(r"(\d+)", path.name)
        return [int(part) if n % 2 else part for n, part in enumerate(parts)]

    return sorted(paths, key=key)
