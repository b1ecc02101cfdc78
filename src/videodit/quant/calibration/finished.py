"""Where a calibration keeps its finished parts, so that it goes on after a kill."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from videodit.core.errors import Damaged
from videodit.files.atomic import atomic
from videodit.files.tensor_files import load_tensors, save_tensors


class FinishedParts:
    """Named groups of tensors in a folder. Without a folder it keeps nothing."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder

    def __truediv__(self, name: str) -> "FinishedParts":
        return FinishedParts(self._folder and self._folder / name)

    def load(self, name: str) -> dict[str, Tensor] | None:
        if self._folder is not None:
            with suppress(FileNotFoundError, Damaged):
                return dict(load_tensors(self._folder / f"{name}.safetensors"))
        return None

    def save(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        if self._folder is not None:
            with atomic(self._folder / f"{name}.safetensors") as scratch:
                save_tensors(scratch, tensors.items())
