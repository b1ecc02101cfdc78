"""What families share whose real variants are pipelines of parts, and whose `nano` ones are not."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch

from videodit.models.family import Family
from videodit.models.parts import Part
from videodit.models.repository import Repository


class BasePipeline(ABC):
    """Where each part of a pretrained model comes from."""

    def __init__(self, location: str, revision: str | None, swaps: Mapping[str, str]) -> None:
        """`swaps` give a file or a folder to take in place of a part."""
        self._repository = Repository("model.pretrained", location, revision)
        self._swaps = {name: Repository(f"model.{name}", path) for name, path in swaps.items()}

    @abstractmethod
    def part(self, name: str) -> Part: ...

    @abstractmethod
    def parameters(self, name: str) -> int:
        """Of an encoder's part. Nothing is downloaded for it."""

    @abstractmethod
    def digest(self, parts: Sequence[str]) -> str | None:
        """Of an encoder's weights, configs and vocabulary. None if a part is absent."""


class PipelineFamily(Family):
    swappable: ClassVar[tuple[str, ...]]
    """The parts that a key of the same name can take from elsewhere."""
    nano_revision: ClassVar[str]
    """Stands for the encoders that are formulas. Changing it makes encoded data stale."""

    revision: str | None = None

    def encoder_bytes(self, dtype: torch.dtype) -> dict[str, int]:
        if (pipeline := self._pipeline()) is None:
            return {}
        return {
            name: sum(map(pipeline.parameters, parts)) * (dtype.itemsize if name == "text" else 4)
            for name, parts in self._encoders().items()
        }

    def check_files(self, *, experts: Sequence[str] = (), encoders: Sequence[str] = ()) -> None:
        if pipeline := self._pipeline():
            parts = [p for name, own in self._encoders().items() if name in encoders for p in own]
            for part in parts if self.starts_random() else [*experts, *parts]:
                pipeline.part(part).check_files()

    def encoder_ids(self) -> dict[str, str | None]:
        pipeline = self._pipeline()
        return {
            name: pipeline.digest(parts) if pipeline else self.nano_revision
            for name, parts in self._encoders().items()
        }

    def _swaps(self) -> dict[str, str]:
        return {part: getattr(self, part) for part in self.changed(*self.swappable)}

    def _describe_source(self, doing: str, hint: str) -> list[str]:
        """`hint` is for a model that is none of the variants."""
        pinned = f" at {self.revision}" if self.revision else ""
        return [
            f"{doing} {self.pretrained}{pinned}",
            *(f"{part} from {source}" for part, source in self._swaps().items()),
            *[f"with general defaults; {hint}"] * (self.variant == "pretrained"),
        ]

    @abstractmethod
    def _pipeline(self) -> BasePipeline | None:
        """None for a `nano` variant."""

    @abstractmethod
    def _encoders(self) -> dict[str, list[str]]:
        """For each key of `encoder_ids`, the pipeline's parts that make it up."""
