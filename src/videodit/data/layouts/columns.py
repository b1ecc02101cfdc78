"""Choosing which columns of a metadata file hold the video, the caption and the extra files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from videodit.core.errors import UserError
from videodit.data.layouts.dataset import LayoutOptions
from videodit.data.layouts.prompts import OPTIONS
from videodit.data.layouts.tables import tidy

# Within each, a row's first non-empty one is taken. A row with a video and an image has the image
# as its source.
_VIDEOS = ("video", "video_path", "media_path", "video_file_name", "output_file_name")
_IMAGES = ("image", "image_path", "image_file_name")
_UNTYPED = ("file_name", "file_names", "path", "filename", "file", "file_path")
TARGETS = _VIDEOS + _UNTYPED + _IMAGES
CAPTIONS = ("caption", "prompt", "text", "cap", "captions", "description")
KNOWN = (*TARGETS, *CAPTIONS)
NO_COLUMN = "none"
"""The `caption_column` which says that no column of an unknown name holds captions."""
_OF_A_FILE = "(_video|_image|_file)?(_path)?"
_EXTRAS = {
    "source": "edit_image|(input|source)_file_names?|reference_video|ref_media_path|source_image",
    "control": rf"vace_video|control{_OF_A_FILE}(_\d+)?|(control|conditioning)\w*_file_names?",
    "mask": f"vace_video_mask|video_mask|mask{_OF_A_FILE}|mask_file_names?",
    "audio": "input_audio|audio(_path|_file_name)?",
    "reference_audio": "reference_audio",
    "audio_mask": "audio_mask",
    "reference": r"vace_reference_image|ref(erence)?_(image|file)(_path)?|\w+_file_names?",
}
# FastVideo's facts about a clip, and the like. They are never the caption.
_NUMBERS = re.compile(
    "|id|index|seed|frames|(lora_)?strength|lora_scale|fps|duration|size|resolution|width|height|num_.*|unnamed.*"
)

_OF_SAMPLING = r"negative_prompt|(sample|num_inference)_steps|\w+_(scale|shift)"


@dataclass(frozen=True)
class Columns:
    """The columns of a metadata file that hold the target, the caption and the extra files."""

    targets: list[str]
    caption: str | None
    extras: dict[str, str]
    """The role of each column that names an extra file, such as `mask`."""

    def is_image(self, column: str) -> bool:
        return column in _IMAGES


def is_caption_name(column: str) -> bool:
    """Return whether a column's name says that it holds captions, as `long_caption` does."""
    words = set(column.split("_"))
    says_so = words & {*CAPTIONS, "prompts", "desc", "sentence", "summary", "tags", "words"}
    return bool(says_so) and not words & {"negative", "neg", "num", "id", "url", "length", "score"}


def choose_columns(path: Path, present: Sequence[str], options: LayoutOptions) -> Columns:
    """Choose among the `present` columns. Two candidates for one job are an error, not a guess."""

    def given(kind: str, name: str | None) -> list[str]:
        if name is not None and tidy(name) not in present:
            raise ask(f"has no column {name}", kind)
        return [] if name is None else [tidy(name)]

    def ask(problem: str, kind: str) -> UserError:
        return UserError(
            f"{path} {problem}: choose among {', '.join(present)} with data.{kind}_column=NAME, or "
            f"--{kind}-column NAME for `videodit pack`"
        )

    has_none = options.caption_column == NO_COLUMN
    captions = given("caption", None if has_none else options.caption_column)
    captions = captions or [column for column in CAPTIONS if column in present]
    targets = given("video", options.video_column) or [c for c in TARGETS if c in present]
    if not targets:
        targets = [column for column in present if re.fullmatch(r"\w+_file_names?", column)]
        # For training, an unknown column is taken to be the videos' under another name.
        known = "|".join([*map(re.escape, captions), *_EXTRAS.values(), *OPTIONS, _OF_SAMPLING])
        all_known = all(re.fullmatch(known, column) for column in present)
        lists_prompts = captions and (options.split == "val" or all_known)
        if len(targets) != 1 and (targets or not lists_prompts):
            raise ask("does not say which column holds the videos", "video")
    extras = {}
    for column in present:
        role = next((role for role, names in _EXTRAS.items() if re.fullmatch(names, column)), None)
        if role and column not in targets + captions:
            extras[column] = role

    if not (captions or has_none):
        taken = [*targets, *extras, *TARGETS, *OPTIONS]
        unknown = [c for c in present if c not in taken and not _NUMBERS.fullmatch(c)]
        captions = [column for column in unknown if is_caption_name(column)]
        if unknown and not captions:
            raise UserError(
                f"{path} does not say which column holds the captions: choose among "
                f"{', '.join(unknown)} with data.caption_column=NAME, or if none does, set "
                f"data.caption_column={NO_COLUMN} (--caption-column for `videodit pack`)"
            )
    if len(captions) > 1:
        raise ask("has more than one column that could be the caption", "caption")
    return Columns(targets, captions[0] if captions else None, extras)
