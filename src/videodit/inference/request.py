"""Turning the files that a user gives beside a prompt into the clip that a task conditions on."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from videodit.core.batch import Clip
from videodit.core.console import warn
from videodit.core.errors import Unusable, UserError
from videodit.core.shapes import ClipShape
from videodit.data.counts import HEAVY_CROP
from videodit.data.shards.reader import read_extra
from videodit.media.frames import MediaInfo, View
from videodit.media.read import probe
from videodit.models.family import Inputs
from videodit.tasks import ImageToVideo, Task

File = str | PathLike[str]
_WORDS = {
    "source": "an image",
    "control": "a control video",
    "mask": "a mask",
    "reference": "a reference",
}


@dataclass(frozen=True)
class Request:
    """The images and videos that one call of `Model.sample` is conditioned on."""

    files: dict[str, list[Path]]
    """The files of each kind: `source`, `control`, `mask` or `reference`."""

    @classmethod
    def of(
        cls,
        images: Sequence[File],
        control: File | None,
        mask: File | None,
        references: Sequence[File],
    ) -> "Request":
        given = {"source": images, "control": control, "mask": mask, "reference": references}
        listed = {r: [f] if isinstance(f, str | PathLike) else f for r, f in given.items() if f}
        return cls(
            {role: [Path(file).expanduser() for file in own] for role, own in listed.items()}
        )

    def task_for(self, trained: Task, inputs: Inputs) -> str | None:
        """Return the task to switch to, for a model that does `t2v` and `i2v` alike, or None."""
        if inputs.frames != "prefix" or trained.label not in ("t2v", "i2v"):
            return None
        wanted = "i2v" if "source" in self.files else "t2v"
        return None if wanted == trained.label else wanted

    def clip(self, prompt: str, shape: ClipShape, task: Task) -> Clip:
        """Read the files into a clip with no pixels. Raise UserError if they do not suit `task`."""
        if unused := [role for role in self.files if role not in task.reads.roles]:
            raise UserError(f"task={task.label} has no use for {_WORDS[unused[0]]}: remove it")
        images = len(self.files.get("source", ()))
        if isinstance(task, ImageToVideo) and images != len(task.given):
            raise UserError(
                f"task={task.label} takes {len(task.given)} of --image, and has {images}"
            )
        if task.needs.source and not images:
            raise UserError(f"task={task.label} needs its source: give it as --image")
        extras = {}
        for role, files in self.files.items():
            for number, path in enumerate(files):
                try:
                    with path.open("rb") as file:
                        info = probe(file)
                        _warn_if_cropped(path, role, info, shape)
                        extras[f"{role}.{number}"] = read_extra(file, info, role, shape, View(), 0)
                except (OSError, Unusable) as reason:
                    raise UserError(f"{path} cannot be used: {reason}") from None
        return Clip(prompt, prompt, shape, None, extras)


def _warn_if_cropped(path: Path, role: str, info: MediaInfo, shape: ClipShape) -> None:
    if role == "source" and (lost := info.cropped_share(shape.height, shape.width)) > HEAVY_CROP:
        warn(
            f"{path} is {info.height}x{info.width}, so {lost:.0%} of it is cropped to make "
            f"{shape.height}x{shape.width}: --height and --width set another size"
        )
