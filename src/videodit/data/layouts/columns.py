"""Choosing which columns of a metadata file hold the video, the caption and the extra files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from videodit.core.errors import UserError
from videodit.data.layouts.dataset import LayoutOptions
from videodit.data.layouts.tables import tidy

# Within each, a row's first non-empty one is taken. A row with a video and an image has the image
# as its source.
_VIDEOS = ("video", "video_path", "media_path", "video_file_name", "output_file_name")
_IMAGES = ("image", "image_path", "image_file_name")
_UNTYPED = ("file_name", "file_names", "path", "filename", "file", "file_path")
TARGETS = _VIDEOS + _UNTYPED + _IMAGES
CAPTIONS = ("caption", "prompt", "text", "cap", "captions", "description")
_EXTRAS = {
    "source": "edit_image|(input|source)_file_names?|reference_video|ref_media_path|source_image",
    "control": r"(vace|control)_video|control_path(_\d+)?|(control|conditioning)\w*_file_names?",
    "mask": "vace_video_mask|video_mask|mask(_path|_file_names?)?",
    "audio": "input_audio|audio(_path|_file_name)?",
    "reference_audio": "reference_audio",
    "audio_mask": "audio_mask",
    "reference": r"vace_reference_image|reference_image|\w+_file_names?",
}
# FastVideo's facts about a clip, and the like. They are never the caption.
_NUMBERS = re.compile(
    "|id|index|seed|frames|(lora_)?strength|lora_scale|fps|duration|size|resolution|width|height|num_.*|unnamed.*"
)


@dataclass(frozen=True)
class Columns:
    """The columns of a metadata file that hold the target, the caption and the extra files."""

    targets: list[str]
    caption: str | None
    extras: dict[str, str]
    """The role of each column that names an extra file, such as `mask`."""

    def is_image(self, column: str) -> bool:
        return column in _IMAGES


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

    captions = given("caption", options.caption_column) or [c for c in CAPTIONS if c in present]
    targets = given("video", options.video_column) or [c for c in TARGETS if c in present]
    if not targets:
        targets = [column for column in present if re.fullmatch(r"\w+_file_names?", column)]
        # For training, an unknown column is taken to be the videos' under another name.
        known = "|".join([*map(re.escape, captions), *_EXTRAS.values()])
        all_known = all(re.fullmatch(known, column) for column in present)
        lists_prompts = captions and (options.split == "val" or all_known)
        if len(targets) != 1 and (targets or not lists_prompts):
            raise ask("does not say which column holds the videos", "video")
    extras = {}
    for column in present:
        role = next((role for role, names in _EXTRAS.items() if re.fullmatch(names, column)), None)
        if role and column not in targets + captions:
            extras[column] = role

    if not captions:
        taken = [*targets, *extras, *TARGETS]
        captions = [c for c in present if c not in taken and not _NUMBERS.fullmatch(c)]
    if len(captions) > 1:
        raise ask("has more than one column that could be the caption", "caption")
    return Columns(targets, captions[0] if captions else None, extras)
