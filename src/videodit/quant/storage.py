"""The base classes of a packed weight, and of what exports need to know of its format.

There are two layouts: ModelOpt's, which diffusers and the serving engines read, and ComfyUI's. They
have the same keys, dtypes and often shapes, so a reader cannot tell them apart.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Literal, Self

import torch
from torch import Tensor

Layout = Literal["modelopt", "comfyui"]


class PackedWeight(ABC):
    """A weight [outputs, inputs] in its number format. A subclass is a dataclass of tensors."""

    @abstractmethod
    def dequantize(self) -> Tensor:
        """Return the values that it stands for, in fp32."""

    def to(self, device: torch.device | str) -> Self:
        """Return this weight on another device."""
        return type(self)(**{name: part.to(device) for name, part in vars(self).items()})

    def tensors(self, layout: Layout, input_amax: Tensor | None = None) -> dict[str, Tensor]:
        """Return the tensors that store it and any static input scale, by their names in a layer.

        A format that no other program reads has each of its fields as `weight.FIELD`.
        """
        return {f"weight.{name}": part for name, part in vars(self).items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], layout: Layout) -> Self:
        """Undo `tensors`."""
        return cls(**{name.removeprefix("weight."): part for name, part in tensors.items()})

    def as_loaded(self) -> "Weight":
        """Return the form in which a served layer takes it: packed, unless it runs decoded."""
        return self


Weight = Tensor | PackedWeight


def values_of(weight: Weight) -> Tensor:
    """Return a weight as an ordinary tensor, decoding it if it is packed."""
    return weight if isinstance(weight, Tensor) else weight.dequantize()


class Storage:
    """Says that a `Gemm` can be exported packed, and that its `pack` returns a `packed_type`.

    This class is a format that only videodit reads. Those of other programs are subclasses.
    """

    formats: tuple[str, ...] = ("packed",)
    """The values of `videodit export --format` that hold it. The first is its own."""
    ends_a_run = True
    """Whether a run writes its own format by default."""
    has_global_scale = False
    """Whether a weight has one scale in all, which layers must share if an engine joins them."""
    stands_alone = False
    """Whether a model's makers read it, and might refuse other formats in the same file."""
    has_unit_scale = False
    """Whether its static input scale is 1, and so needs no measuring."""

    def __init__(self, packed_type: type[PackedWeight]) -> None:
        self.packed_type = packed_type

    def needs_input_scale(self, form: str, has_dynamic_scales: bool) -> bool:
        """Return whether an export format needs a static input scale for the layer.

        `has_dynamic_scales` says whether all readers of the model's ComfyUI file can do without.
        """
        return False

    def input_amax(self, measured: Tensor | None) -> Tensor:
        """Return the amax of that scale, given the largest input. None gives a scale of 1."""
        raise NotImplementedError

    def caveat(self, form: str) -> str | None:
        """Return what an export format cannot say about the layer, if anything."""
        return None

    def modelopt_settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return ModelOpt's name for the format with its details, and its config group."""
        raise NotImplementedError

    def comfyui_label(self, inputs: int) -> dict[str, Any]:
        """Return what ComfyUI is told of a layer with this many inputs."""
        raise NotImplementedError


def without_mixing(storages: Mapping[str, Storage]) -> dict[str, Storage]:
    """Return the layers that stay packed in a file for makers whose code runs one format."""
    return {name: each for name, each in storages.items() if each.stands_alone} or dict(storages)
