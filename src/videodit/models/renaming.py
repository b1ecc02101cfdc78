"""Reading a model from files whose tensors have other names than in diffusers."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from torch import Tensor

from videodit.models.parts import Part
from videodit.models.weight_files import read_shapes, read_weights

Rules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]
"""Regular expressions with their replacements, applied in turn."""
Shapes = dict[str, tuple[int, ...]]


def renamed(name: str, rules: Rules) -> str:
    """Return a tensor's name after each rule has been applied to it."""
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def count_of(shapes: Shapes, prefix: str) -> int:
    """Return the length of the list of modules that has this name."""
    return len({found[1] for name in shapes if (found := re.match(rf"{prefix}\.(\d+)\.", name))})


class RenamedPart(Part):
    """A part under its makers' tensor names, whose config is worked out from the shapes."""

    label: ClassVar[str]
    rules: ClassVar[Rules]

    @abstractmethod
    def _config(self, shapes: Shapes) -> dict[str, Any]:
        """Return the config that these shapes, under diffusers' names, imply."""

    def owns(self, name: str) -> bool:
        """Return whether a stored tensor is this part's, in a file that holds other models too."""
        return True

    def config(self) -> dict[str, Any]:
        stored = read_shapes(self.files(), self.owns)
        try:
            return self._config({renamed(name, self.rules): size for name, size in stored.items()})
        except KeyError as error:
            raise self.repository.error(f"holds no {self.label}: it lacks {error}") from None

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((renamed(n, self.rules), t) for n, t in read_weights(self.files(), self.owns))
