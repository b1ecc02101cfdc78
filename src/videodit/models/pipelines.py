"""Pipelines, which say where a model's parts come from, and the families that are built on them.

A pretrained model's pipeline finds files. A `nano` variant's has formulas in their place.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

import torch

from videodit.core.errors import UserError
from videodit.models.family import Family
from videodit.models.parts import Part
from videodit.models.repository import Repository, without_downloads


class BasePipeline(ABC):
    """Finds each part of a pretrained model, such as `transformer` or `vae`, and loads none."""

    def __init__(self, location: str, revision: str | None, swaps: Mapping[str, str]) -> None:
        """Open a folder or Hub id. `swaps` give a file or a folder to take in place of a part."""
        self._repository = Repository("model.pretrained", location, revision)
        self._swaps = {name: Repository(f"model.{name}", path) for name, path in swaps.items()}

    @abstractmethod
    def part(self, name: str) -> Part:
        """Return the part with this diffusers folder name."""

    @abstractmethod
    def parameters(self, name: str) -> int:
        """Return the number of parameters in an encoder's part, without downloading it."""

    @abstractmethod
    def digest(self, parts: Sequence[str]) -> str | None:
        """Digest an encoder's weights, configs and vocabulary. Return None if a part is absent."""

    def check_part(self, name: str) -> None:
        """Raise UserError if a local part's files are missing or incomplete."""
        self.part(name).check_files()

    def is_downloaded(self, name: str) -> bool:
        """Return whether a part is local, or its weights can be had from its Hub repository."""
        part = None
        try:
            part = self.part(name)
            return part.repository.is_local or bool(part.files())
        except UserError:  # a local one that is absent gets its own error elsewhere
            return part is None and self._swaps.get(name, self._repository).is_local


class BaseNanoPipeline:
    """The pipeline of a `nano` variant, whose encoders are formulas and have no files."""

    def __init__(self, revision: str) -> None:
        self._revision = revision

    def parameters(self, name: str) -> int:
        return 0

    def digest(self, parts: Sequence[str]) -> str:
        return self._revision

    def check_part(self, name: str) -> None:
        """Accept every part, since none has a file that could be missing."""

    def is_downloaded(self, name: str) -> bool:
        return True


class PipelineFamily(Family):
    """A family whose real variants are diffusers pipelines. It checks and digests their files.

    A subclass implements `_pipeline` and `_encoders` beside `Family`'s abstract methods, and gets
    `encoder_ids` from them.
    """

    swappable: ClassVar[tuple[str, ...]]
    """The parts that a setting of the same name can take from elsewhere."""
    nano_revision: ClassVar[str]
    """The id of the `nano` variants' encoders. Changing it makes encoded data stale."""

    revision: str | None = None

    def encoder_bytes(self, dtype: torch.dtype) -> dict[str, int]:
        sizes, pipeline = {}, self._parts()
        for name, parts in self._encoders().items():
            itemsize = dtype.itemsize if name == "text" else 4  # the others run in fp32
            sizes[name] = itemsize * sum(map(pipeline.parameters, parts))
        return sizes

    def check_files(self, *, experts: Sequence[str] = (), encoders: Sequence[str] = ()) -> None:
        pipeline = self._parts()
        needed = [] if self.starts_random() else list(experts)
        for name, parts in self._encoders().items():
            if name in encoders:
                needed += parts
        for part in needed:
            pipeline.check_part(part)

    def encoder_ids(self) -> dict[str, str | None]:
        pipeline = self._parts()
        return {name: pipeline.digest(parts) for name, parts in self._encoders().items()}

    def encoder_ids_at_hand(self, needed: Collection[str] = ()) -> dict[str, str | None]:
        pipeline = self._parts()
        return {
            name: pipeline.digest(parts) if name in needed or self.is_downloaded(name) else None
            for name, parts in self._encoders().items()
        }

    def is_downloaded(self, encoder: str) -> bool:
        with without_downloads():
            return all(map(self._parts().is_downloaded, self._encoders().get(encoder, ())))

    @abstractmethod
    def _pipeline(self) -> BasePipeline | None:
        """Return the pretrained model's pipeline, or None for a `nano` variant."""

    @abstractmethod
    def _encoders(self) -> dict[str, list[str]]:
        """Return, for each key of `encoder_ids`, the names of the parts that make it up."""

    def _parts(self) -> BasePipeline | BaseNanoPipeline:
        """Return the pipeline in use, so that no other method has to ask which kind it is."""
        return self._pipeline() or BaseNanoPipeline(self.nano_revision)

    def _swaps(self) -> dict[str, str]:
        return {part: getattr(self, part) for part in self.changed(*self.swappable)}

    def _describe_source(self, doing: str, hint: str) -> list[str]:
        """Return banner lines on where the parts come from. `hint` is for an unknown variant."""
        pinned = f" at {self.revision}" if self.revision else ""
        lines = [f"{doing} {self.pretrained}{pinned}"]
        lines += [f"{part} from {source}" for part, source in self._swaps().items()]
        if self.variant == "pretrained":
            lines.append(f"with general defaults; {hint}")
        return lines
