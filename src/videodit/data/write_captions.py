"""`videodit caption`: writing NAME.txt beside each video and still that has no caption."""

import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from videodit.core.console import console, counted, warn, with_progress
from videodit.core.device import Compute
from videodit.core.errors import Unusable, UserError
from videodit.core.shapes import ClipShape
from videodit.core.threads import map_in_threads
from videodit.data.layouts.dataset import LayoutOptions, is_media, stem_key
from videodit.data.layouts.detect import find_dataset
from videodit.data.layouts.sidecars import lacks_caption
from videodit.files.atomic import write_text
from videodit.media.read import probe, read_clip
from videodit.models import vision_language
from videodit.models.vision_language import VisionLanguageModel

_QUESTION = "Describe this {} in one or two sentences."
_PREAMBLE = re.compile(
    r"^(in )?(the|this) (video|clip|image|picture|photo(graph)?)( clip)?"
    r"(,| (shows|showcases|depicts|features|captures|displays|presents))\s+",
    re.IGNORECASE,
)
_FPS = 16
"""The rate at which a file's frames are counted, to choose those that the model sees."""


def write_captions(folder: Path, location: str, compute: Compute, question: str | None) -> None:
    """Caption what training would find without one. Each caption is on disk as soon as it is made.

    `location` is the vision-language model's folder or Hub id.
    """
    if not (folder.is_dir() or (folder.is_file() and is_media(folder))):
        raise UserError(f"{folder} is not a folder, a video or a picture: check the path")
    items = find_dataset(folder, LayoutOptions()).items
    if (folder / "train").is_dir():  # it may have a folder for each split
        with suppress(UserError):
            more = find_dataset(folder, LayoutOptions(split="val")).items
            items += [] if more == items else [item for item in more if item.target]
    if not any(item.target for item in items):
        raise UserError(f"{folder} holds no videos or pictures")
    targets = dict.fromkeys(item.target for item in items if lacks_caption(item))
    files = [file for file in targets if isinstance(file, Path) and file.is_file()]
    counts = Counter({"had one": len(items) - len(targets), "skipped": len(targets) - len(files)})
    if files:
        model = VisionLanguageModel(vision_language.fetch("--model", location), compute)
    beside = (f for parent in {file.parent for file in files} for f in parent.iterdir())
    namesakes = Counter(map(stem_key, filter(is_media, beside)))

    read = zip(files, map_in_threads(_frames_or_reason, files), strict=True)
    for file, frames in with_progress(read, len(files), "Captioning"):
        try:
            if isinstance(frames, Unusable):
                raise frames
            asked = question or _QUESTION.format("video" if len(frames) > 1 else "picture")
            if not (caption := tidy(model.answer(frames, asked))):
                raise Unusable("the model said nothing about it")
        except Unusable as reason:
            warn(f"skipping {file}: {reason}")
            counts["skipped"] += 1
            continue
        # a.txt would be the caption of both a.mov and a.heic.
        name = file.name if namesakes[stem_key(file)] > 1 else file.stem
        if (out := file.with_name(f"{name}.txt")).exists() and out.read_bytes().strip():
            warn(f"skipping {file}: {out.name} is there, and is not read as its caption")
            counts["skipped"] += 1
            continue
        write_text(out, f"{caption}\n")
        console.print(f"{file.name}: {caption}")
        counts["written"] += 1
    others = "".join(f", {counts[key]:,} {key}" for key in ("had one", "skipped") if counts[key])
    console.print(f"{counted(counts['written'], 'caption')} written{others}.", style="bold")


def tidy(answer: str) -> str:
    """Return an answer as a prompt: one line, with no "The video shows" and no unfinished end."""
    printable = "".join(letter if letter.isprintable() else " " for letter in answer)
    text = _PREAMBLE.sub("", " ".join(printable.split()))
    if whole := re.match(r".*[.!?。][\"”]?(?=\s|$)", text):
        text = whole[0]
    return text[:1].upper() + text[1:]


def _frames_or_reason(file: Path) -> Tensor | Unusable:
    """Return some frames from all of a file's length. Only those are decoded."""
    try:
        with file.open("rb") as stream:
            info = probe(stream)
            shape = ClipShape(1, *vision_language.shown_size(info.height, info.width), _FPS)
            numbers = vision_language.frame_numbers(info.frames_at(_FPS))
            return torch.cat([read_clip(stream, shape, first=number) for number in numbers])
    except Unusable as reason:
        return reason
    except OSError as error:
        return Unusable(error.strerror)
