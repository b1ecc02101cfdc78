"""The base classes of a family with pretrained parts, and of the pipeline that finds them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, TypeVar

import torch

from videodit.core.errors import UserError
from videodit.files.checksums import digest_of
from videodit.models.family import Family
from videodit.models.parts import Part
from videodit.models.repository import Repository, without_downloads
from videodit.models.weight_files import read_shapes

P = TypeVar("P", bound="BasePipeline")


class PipelineFamily(Family):
    """A family whose real variants are diffusers pipelines. It checks and digests their files.

    A subclass implements `_pipeline` and `_encoders` beside `Family`'s abstract methods, and gets
    `encoder_ids` from them. Its `nano` variants have no pipeline: their encoders are formulas.
    """

    swappable: ClassVar[tuple[str, ...]]
    """The parts that a setting of the same name can take from elsewhere."""
    nano_revision: ClassVar[str]
    """The id of the `nano` variants' encoders. Changing it makes encoded data stale."""

    revision: str | None = None

    @abstractmethod
    def _pipeline(self) -> "BasePipeline | None":
        """Return the pretrained model's pipeline, or None for a `nano` variant. See `_open`."""

    @abstractmethod
    def _encoders(self) -> dict[str, list[str]]:
        """Return, for each key of `encoder_ids`, the names of the parts that make it up."""

    def check_source(self, example: str, for_real: Sequence[str], sizes: Sequence[str]) -> None:
        """Raise ValueError if the settings mix a `nano` variant, which has no weights, with others.

        `example` is a real variant to suggest. Only real variants may set the keys `for_real`, and
        only `nano` ones may set the keys `sizes`, which they must.
        """
        variant = f"model.variant={self.variant}"
        if not self.variant.startswith("nano"):
            if self.pretrained is None:
                raise ValueError(f"{variant} needs model.pretrained: set it, or use {example}")
            if keys := self.changed(*sizes):
                raise ValueError(f"model.{keys[0]} comes from the pretrained model: remove it")
        elif self.pretrained is not None:
            raise ValueError(f"{variant} has no pretrained weights: set only one of the two")
        elif keys := self.changed(*for_real):
            raise ValueError(f"model.{keys[0]} needs model.pretrained or a real model.variant")
        elif keys := [key for key in sizes if getattr(self, key) is None]:
            raise ValueError(f"model.{keys[0]} must be given for nano")

    def check_files(self, *, experts: Sequence[str] = (), encoders: Sequence[str] = ()) -> None:
        if (pipeline := self._pipeline()) is None:
            return
        needed = [] if self.starts_random() else list(experts)
        for name, parts in self._encoders().items():
            if name in encoders:
                needed += parts
        for part in needed:
            pipeline.part(part).check_files()

    def is_downloaded(self, encoder: str) -> bool:
        with without_downloads():
            pipeline, parts = self._pipeline(), self._encoders().get(encoder, ())
            return pipeline is None or all(map(pipeline.is_downloaded, parts))

    def encoder_ids(self) -> dict[str, str | None]:
        return self.encoder_ids_at_hand(needed=self._encoders())

    def encoder_ids_at_hand(self, needed: Collection[str] = ()) -> dict[str, str | None]:
        if (pipeline := self._pipeline()) is None:
            return dict.fromkeys(self._encoders(), self.nano_revision)
        return {
            name: pipeline.digest(parts) if name in needed or self.is_downloaded(name) else None
            for name, parts in self._encoders().items()
        }

    def encoder_bytes(self, dtype: torch.dtype) -> dict[str, int]:
        sizes, pipeline = {}, self._pipeline()
        for name, parts in self._encoders().items():
            itemsize = dtype.itemsize if name == "text" else 4  # the others run in fp32
            sizes[name] = itemsize * sum(map(pipeline.parameters, parts)) if pipeline else 0
        return sizes

    def _open(self, kind: Callable[..., P], *more: object) -> P | None:
        """Return the pipeline of these settings, opened once so that it reads its configs once."""
        if self.pretrained is None:
            return None
        arguments = (self.pretrained, self.revision, self._swaps(), *more)
        if vars(self).get("_opened_with") != arguments:  # `model_copy` hands on the original's
            vars(self).update(_opened=kind(*arguments), _opened_with=arguments)
        return vars(self)["_opened"]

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


class BasePipeline(ABC):
    """Finds each part of a pretrained model, such as `transformer` or `vae`, and loads none.

    A subclass implements `part`. The other methods suit a pipeline in diffusers' layout.
    """

    def __init__(self, location: str, revision: str | None, swaps: Mapping[str, str]) -> None:
        """Open a folder or Hub id. `swaps` give a file or a folder to take in place of a part."""
        self._repository = Repository("model.pretrained", location, revision)
        self._swaps = {name: Repository(f"model.{name}", path) for name, path in swaps.items()}

    @abstractmethod
    def part(self, name: str) -> Part:
        """Return the part with this diffusers folder name."""

    def vocabulary(self) -> Path:
        """Return the file of the tokenizer's vocabulary."""
        return find_vocabulary((self._repository, "tokenizer"))

    def parameters(self, name: str) -> int:
        """Return the number of parameters in an encoder's part, without downloading it."""
        with suppress(UserError):
            if self._source(name).is_local and (part := self.part(name)).repository.is_local:
                return sum(map(math.prod, read_shapes(part.files(), part.owns).values()))
        return self._released_parameters(name)

    def digest(self, parts: Sequence[str]) -> str | None:
        """Digest an encoder's weights, configs and vocabulary. Return None if a part is absent."""
        digests = []
        try:
            for name in parts:
                more = [self.vocabulary()] if name == "text_encoder" else []
                digests.append(self.part(name).digest(*more))
        except UserError:
            return None
        return self._joined(digests)

    def is_downloaded(self, name: str) -> bool:
        """Return whether a part is local, or its weights can be had from its Hub repository."""
        part = None
        try:
            part = self.part(name)
            return part.repository.is_local or bool(part.files())
        except UserError:  # a local one that is absent gets its own error elsewhere
            return part is None and self._source(name).is_local

    def _source(self, name: str) -> Repository:
        return self._swaps.get(name, self._repository)

    def _released_parameters(self, name: str) -> int:
        """Return the size to assume for a part whose files are not here."""
        return 0

    def _joined(self, digests: list[str]) -> str:
        return digest_of(digests)


def find_vocabulary(*places: tuple[Repository, str]) -> Path:
    """Search these folders for a vocabulary. Without it a tokenizer loads, and knows no words."""
    for repository, folder in places:
        for pattern in ("tokenizer.json", "*.model"):
            if found := repository.files(folder, pattern):
                return found[0]
    repository, folder = places[0]
    raise repository.error(f"has no {folder}/tokenizer.json: download it again")
