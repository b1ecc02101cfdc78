"""The Recipe seam: what a choice of `precision` does to a model."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

from videodit.core.device import ComputeDtype
from videodit.core.spec import Component
from videodit.quant.linear import Gemm, swap_linears


@dataclass(frozen=True)
class Prepared:
    """What `prepare` changed, and the switch for it."""

    layers: tuple[str, ...] = ()
    gemm: Gemm | None = None

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[str]:
        return iter(self.layers)

    @property
    def enabled(self) -> bool:
        """Whether the layers quantize. When they do not, they compute what `nn.Linear` does."""
        return self.gemm is not None and self.gemm.enabled

    def enable(self, enabled: bool = True) -> None:
        if self.gemm is not None:
            self.gemm.enabled = enabled

    @contextmanager
    def quantizing(self, enabled: bool = True) -> Iterator[None]:
        before = self.enabled
        self.enable(enabled)
        try:
            yield
        finally:
            self.enable(before)

    def state_dict(self) -> dict[str, Tensor]:
        """The recipe's own state, such as calibrated scales. It never enters the model's."""
        return {} if self.gemm is None else self.gemm.state_dict()

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if self.gemm is not None:
            self.gemm.load_state_dict(state)


class Recipe(Component):
    """A precision. The model's parameters and state-dict keys are the same under all of them."""

    label: ClassVar[str]
    """A word for the names of run folders."""
    block_size: ClassVar[int] = 1
    """How many neighbours along a linear's input share a scale, and so must stay on one rank."""

    compute_dtype: ComputeDtype = "auto"
    start: int | float = Field(default=0, ge=0)
    """Steps to train dense first: a whole number, or a fraction of the run."""

    @field_validator("start")
    @classmethod
    def _step_or_fraction(cls, start: int | float) -> int | float:
        if isinstance(start, float) and start >= 1:
            raise ValueError("must be a whole number of steps, or a fraction below 1")
        return start

    def dense_steps(self, max_steps: int) -> int:
        return self.start if isinstance(self.start, int) else int(self.start * max_steps + 1e-9)

    @abstractmethod
    def prepare(self, model: nn.Module, default_include: str) -> Prepared:
        """Change `model` in place. `default_include` matches the layers that suit its family."""

    @abstractmethod
    def describe(self, device: torch.device) -> str:
        """The format and the kernel that will run, for the banner."""


class Dense(Recipe):
    """No quantization."""

    label: ClassVar[str] = "dense"

    @field_validator("start")
    @classmethod
    def _nothing_to_delay(cls, start: int | float) -> int | float:
        if start:
            raise ValueError("has no effect on a dense run: remove it, or use precision=nvfp4_qat")
        return start

    def prepare(self, model: nn.Module, default_include: str) -> Prepared:
        return Prepared()

    def describe(self, device: torch.device) -> str:
        return "dense"


class LinearRecipe(Recipe):
    """A precision that replaces the GEMM of linear layers."""

    include: str | None = None
    """A regular expression over layer names, in place of the family's default."""

    @abstractmethod
    def gemm(self) -> Gemm: ...

    @abstractmethod
    def pack(self, weight: Tensor) -> Any:
        """A weight in its storage format, holding exactly the values that the forward uses."""

    def prepare(self, model: nn.Module, default_include: str) -> Prepared:
        gemm = self.gemm()
        include = default_include if self.include is None else self.include
        return Prepared(swap_linears(model, include, gemm), gemm)
