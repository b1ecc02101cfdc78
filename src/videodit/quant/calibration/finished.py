"""Where `videodit quantize` keeps its finished parts, so that it goes on after a kill."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from torch import Tensor

from videodit.cluster.world import World
from videodit.core.console import with_progress
from videodit.core.errors import Damaged
from videodit.files.atomic import atomic
from videodit.files.tensor_files import load_tensors, save_tensors

Part = dict[str, Tensor]


class FinishedParts:
    """Named groups of tensors in a folder. Without a folder it keeps nothing."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder

    def __truediv__(self, name: str) -> "FinishedParts":
        return FinishedParts(self._folder and self._folder / name)

    def load(self, name: str) -> Part | None:
        if self._folder is not None:
            with suppress(FileNotFoundError, Damaged):
                return dict(load_tensors(self._folder / f"{name}.safetensors"))
        return None

    def save(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        if self._folder is not None:
            with atomic(self._folder / f"{name}.safetensors") as scratch:
                save_tensors(scratch, tensors.items())

    def complete(
        self, makers: Mapping[str, Callable[[], Part]], world: World, doing: str
    ) -> dict[str, Part]:
        """Make and save the parts that are missing, one on each rank at a time, and return all.

        Every rank calls it. Only rank zero uses the folder and gets the parts, which are on the
        host, so the ranks need not share a disk.
        """
        saved = ((name, self.load(name)) for name in makers if world.is_rank_zero)
        parts = {name: part for name, part in saved if part is not None}
        missing = world.on_rank_zero(lambda: [name for name in makers if name not in parts])
        made: dict[str, Part] = {}

        def make(names: list[str]) -> None:
            made.clear()
            made.update({name: makers[name]() for name in names[world.rank :: world.size]})

        def keep(of_each_rank: list[dict[str, Part]]) -> None:
            for name, part in (item for own in of_each_rank for item in own.items()):
                self.save(name, parts.setdefault(name, part))

        starts = range(0, len(missing), world.size)
        for start in with_progress(starts, len(starts), doing):
            world.on_all(partial(make, missing[start : start + world.size]))
            world.on_rank_zero(partial(keep, world.gather(made)))
        return parts
