"""The prompts of `--prompts`, read as those of `data.val` are, and the shipped ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from videodit.core.console import warn
from videodit.core.errors import Unusable, UserError
from videodit.data.buckets import Grid
from videodit.data.captions import caption_text, with_trigger
from videodit.data.layouts.dataset import LayoutOptions, extension
from videodit.data.layouts.detect import find_dataset
from videodit.data.layouts.metadata import prompt_lines
from videodit.data.layouts.tables import TABLE_EXTENSIONS
from videodit.media.read import IMAGE_EXTENSIONS


@dataclass(frozen=True)
class Prompt:
    """A prompt, and what it asks of its own video. None leaves a setting to the caller."""

    text: str
    seed: int | None = None
    frames: int | None = None
    height: int | None = None
    width: int | None = None
    strength: float | None = None
    """The factor on the model's LoRAs."""
    images: tuple[Path, ...] = ()

    def size_on(self, grid: Grid) -> dict[str, int]:
        """Return the sides that it asks for, rounded down to what a model takes."""
        height, width = grid.size(self.height or 1, self.width or 1)
        size = {"frames": grid.length(self.frames or 1), "height": height, "width": width}
        return {side: length for side, length in size.items() if getattr(self, side)}


def read_prompts(path: Path, trigger: str | None) -> list[Prompt]:
    """Read a text file, a table or a TOML of prompts, with `trigger` in place of `[trigger]`."""
    read = find_dataset if extension(path) in (*TABLE_EXTENSIONS, "toml") else prompt_lines
    dataset, prompts = read(path, LayoutOptions(split="val")), []
    for item in dataset.items:
        try:
            if item.problem:
                raise Unusable(item.problem)
            text = with_trigger(caption_text(item.caption) or trigger or "", trigger)
        except (Unusable, UserError) as reason:
            raise UserError(f"{path}, {item.name}: {reason}") from None
        asked = {key: item.own[key] for key in Prompt.__annotations__ if key in item.own}
        files = [f for f in [*item.extras.get("source", ()), item.target] if isinstance(f, Path)]
        images = tuple(file for file in files if extension(file) in IMAGE_EXTENSIONS)
        prompts.append(Prompt(text, images=images, **asked))
    for note in dataset.notes:
        warn(note)
    return prompts


def prompt_texts(given: Path | Sequence[str], trigger: str | None) -> list[str]:
    """Return the texts of a file or list of prompts, for a command that sets the seeds and size."""
    if not isinstance(given, Path):
        return [with_trigger(text, trigger) for text in given]
    prompts = read_prompts(given.expanduser(), trigger)
    if any(prompt != Prompt(prompt.text) for prompt in prompts):
        warn(f"only the texts of {given} are used here: `sample` and data.val follow its options")
    return [prompt.text for prompt in prompts]


def shipped_prompts(trigger: str | None = None) -> list[str]:
    """Return a varied list. Every other one has a LoRA's `trigger`, so that both uses are seen."""
    file = resources.files(__package__) / "prompts.txt"
    prompts = file.read_text(encoding="utf-8").splitlines()
    if trigger:
        prompts[::2] = [f"{trigger}, {prompt}" for prompt in prompts[::2]]
    return prompts
