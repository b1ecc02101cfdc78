"""The config's `optim` section."""

import inspect
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from videodit.config.targets import target_class
from videodit.core.spec import Moment, Pattern, Spec, steps_until

if TYPE_CHECKING:
    from torch.optim import Optimizer

Beta = Annotated[float, Field(ge=0, lt=1)]
_COMMON = ("lr", "betas", "eps", "weight_decay")


class OptimSettings(Spec):
    """The `optim` keys, with the checks that do not import the optimizer."""

    target: str = Field(default="torch.optim.AdamW", alias="_target_")
    lr: NonNegativeFloat
    betas: tuple[Beta, ...] | None
    eps: PositiveFloat | None
    weight_decay: NonNegativeFloat | None
    options: dict[str, Any]

    scale_lr: Literal["none", "linear", "sqrt"]
    warmup_steps: Moment
    schedule: Literal["plateau", "constant", "linear", "cosine"]
    decay_fraction: float | None = Field(ge=0, le=1)
    final_lr_ratio: float = Field(ge=0, lt=1)

    max_grad_norm: NonNegativeFloat
    max_grad_value: NonNegativeFloat
    freeze: Pattern | None

    def lr_at(self, step: int, max_steps: int, batch_size: int) -> float:
        """Return the learning rate of a step, counted from 1."""
        from videodit.optim.schedule import lr_factor  # late, since that package imports torch

        warmup, decay = steps_until(self.warmup_steps, max_steps), self.decay_fraction or 0.0
        factor = lr_factor(step, max_steps, warmup, decay, self.schedule, self.final_lr_ratio)
        return self.peak_lr(batch_size) * factor

    def peak_lr(self, batch_size: int) -> float:
        """Return the learning rate after warm-up, scaled for this global batch size."""
        return self.lr * batch_size ** {"none": 0, "linear": 1, "sqrt": 0.5}[self.scale_lr]

    @model_validator(mode="after")
    def _keys_have_an_effect(self) -> Self:
        if self.decay_fraction and self.schedule != "plateau":
            raise ValueError("optim.decay_fraction is for optim.schedule=plateau: remove it")
        if self.final_lr_ratio and not (
            self.decay_fraction or self.schedule in ("linear", "cosine")
        ):
            raise ValueError("optim.final_lr_ratio needs an lr that falls: set optim.schedule")
        if own := sorted(self.options.keys() & set(_COMMON)):
            raise ValueError(f"optim.options.{own[0]} has a key of its own: use optim.{own[0]}")
        return self


class OptimSpec(OptimSettings):
    """The `optim` section, checked against the optimizer class that it names."""

    def build(self, groups: list[dict[str, Any]]) -> "Optimizer":
        return self._class()(groups, **self._arguments())

    @model_validator(mode="after")
    def _the_optimizer_takes_them(self) -> Self:
        taken = inspect.signature(self._class()).parameters
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in taken.values())
        unknown = sorted(self._arguments().keys() - taken.keys())
        if unknown and not takes_any:
            key = unknown[0]
            fix = f"optim.options.{key}" if key in self.options else f"it with optim.{key}=null"
            raise ValueError(f"optim._target_={self.target} takes no {key}: remove {fix}")
        if self._is_adamw() and self.betas and len(self.betas) != 2:
            raise ValueError("optim.betas should be two numbers")
        return self

    def _class(self) -> Any:
        from torch.optim import Optimizer

        return target_class({"_target_": self.target}, Optimizer)

    def _is_adamw(self) -> bool:
        from torch.optim import AdamW

        return self._class() is AdamW

    def _arguments(self) -> dict[str, Any]:
        common = {key: getattr(self, key) for key in _COMMON}
        fused = {"fused": True} if self._is_adamw() else {}
        return fused | {k: v for k, v in common.items() if v is not None} | self.options
