"""Finding the clips and captions in what the user points at."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from videodit.core.errors import UserError
from videodit.media.read import VIDEO_EXTENSIONS


@dataclass(frozen=True)
class ClipFiles:
    name: str
    video: Path
    caption: Path | None
    needs_caption: bool


def is_video(path: Path) -> bool:
    return path.suffix[1:].lower() in VIDEO_EXTENSIONS


def find_clips(source: Path) -> list[ClipFiles]:
    """One video, or all those under a folder. The caption of `a.mp4` is `a.txt` beside it."""
    if source.is_dir():
        root, files = source, sorted(_visible_files(source))
        videos = [path for path in files if is_video(path)]
    elif not source.exists():
        raise UserError(f"{source} does not exist: check the path")
    elif is_video(source):
        root, files, videos = source.parent, list(source.parent.iterdir()), [source]
    else:
        raise UserError(
            f"{source} is not a video ({', '.join(VIDEO_EXTENSIONS)}), a folder of clips or a .tar"
        )
    captions = {_stem(path): path for path in files if path.suffix.lower() == ".txt"}
    return [
        ClipFiles(
            name=os.fsencode(video.relative_to(root).as_posix()).decode(errors="replace"),
            video=video,
            caption=captions.get(_stem(video)),
            needs_caption=source.is_dir(),
        )
        for video in videos
    ]


def _visible_files(folder: Path) -> Iterator[Path]:
    """Hidden names are not data: `._clip.mp4`, `.git`, other trainers' caches."""
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(parent, name) for name in files if not name.startswith("."))


def _stem(path: Path) -> str:
    """macOS and Linux spell accented names in different Unicode normal forms."""
    return unicodedata.normalize("NFC", str(path.with_suffix("")))
