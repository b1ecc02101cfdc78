"""The config's sections that need no torch, so that the commonest mistakes are refused at once.

The whole config is checked after these. It repeats them, with the model's own geometry.
"""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, cast

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from videodit.config.targets import target_class
from videodit.core.shapes import Geometry
from videodit.core.spec import Moment, Pattern, Spec, steps_until
from videodit.data.spec import DataSpec
from videodit.files.paths import location

if TYPE_CHECKING:
    from torch.optim import Optimizer


_PRESETS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "auto": ((), ()),  # until a run has found what fits
    "full": ((), ()),
    "attention": (("attention",), ()),
    "matmul": (("matmul",), ()),
    "offload": ((), ("input",)),
}


class TrainerSpec(Spec):
    max_steps: PositiveInt
    epochs: PositiveFloat | None
    """The run's length in passes over the training data, in place of `max_steps`."""
    accelerator: Literal["auto", "cpu", "cuda"]
    devices: PositiveInt
    num_nodes: PositiveInt
    max_bad_steps: NonNegativeInt

    activation_checkpointing: Literal[
        "auto", "none", "full", "attention", "matmul", "offload", "custom"
    ]
    keep_activations: tuple[Pattern, ...] = ()
    offload_activations: tuple[Pattern, ...] = ()
    offload_weights: Literal["none", "blocks", "idle_expert"] = "none"

    compile: bool = False
    attention: Literal["auto", "flash", "cudnn", "efficient", "flash3", "math"] = "auto"
    deterministic: bool
    tf32: bool | None

    @property
    def kept(self) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
        """The activations that stay on the device, and on the host. None if all of them stay."""
        if self.activation_checkpointing == "custom":
            return self.keep_activations, self.offload_activations
        return _PRESETS.get(self.activation_checkpointing)

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        lists = ("keep_activations", "offload_activations")
        self.only_under("activation_checkpointing", ["custom"], *lists)
        if self.activation_checkpointing == "custom" and not self.changed(*lists):
            raise ValueError(f"activation_checkpointing=custom needs {' or '.join(lists)}")
        if both := {*self.keep_activations} & {*self.offload_activations}:
            raise ValueError(f"{both.pop()} is in both {' and '.join(lists)}: choose one")
        if self.offload_weights == "blocks" and self.kept is None:
            raise ValueError(
                "offload_weights=blocks needs activation_checkpointing, or the backward pass would "
                "hold every block on the device: use full"
            )
        on_device, on_host = self.kept or ((), ())
        products = {*on_device} - {"input"}
        is_simple = not on_host and self.offload_weights != "blocks"
        if self.compile and (
            {*on_host} - {"input"}
            or (products and not (is_simple and products <= {"attention", "matmul"}))
        ):
            raise ValueError(
                "a compiled block can keep `attention` and `matmul` on the device, or else have "
                "its input and weights offloaded: choose one of those, or remove trainer.compile"
            )
        return self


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
        from videodit.optim import lr_factor  # late, since that package imports torch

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


def is_a_cost(metric: str) -> bool:
    """Return whether a metric's name says that lower is better: a loss or a Fréchet distance."""
    return any(word in metric for word in ("loss", "/fid", "/fd_"))


class RunSpec(Spec):
    dir: Path | str | None
    """The run folder, which is a string if it is in an object store."""

    @field_validator("dir", mode="before")
    @classmethod
    def _absolute(cls, path: object) -> Path | str | None:
        if path == "":
            raise ValueError("is empty: give a folder, or null for the default one")
        if path is None:
            return None
        return location(str(path)) if "://" in str(path) else Path(location(str(path)))


class CheckpointSpec(Spec):
    every: NonNegativeInt
    keep: NonNegativeInt
    best: str | None
    best_is: Literal["auto", "max", "min"]
    optimizer: bool
    asynchronous: bool

    @property
    def best_is_least(self) -> bool:
        return self.best_is == "min" or (self.best_is == "auto" and is_a_cost(str(self.best)))

    def resolved(self, loss_is_held_out: bool) -> Self:
        """Return these settings with a metric, or None, in place of `best: auto`."""
        if self.best != "auto":
            return self
        return self.model_copy(update={"best": "val/loss" if loss_is_held_out else None})

    @model_validator(mode="after")
    def _direction_has_a_metric(self) -> Self:
        if self.best == "auto" and self.best_is != "auto":
            raise ValueError("checkpoint.best_is needs a metric: add checkpoint.best=METRIC")
        return self


class EmaSpec(Spec):
    decay: Beta


class SlurmSpec(Spec):
    requeue: bool


class LogSpec(Spec):
    every: NonNegativeInt
    sample_keys: bool
    footage: bool
    quantization_every: NonNegativeInt
    peak_tflops: PositiveFloat | None


class ProfileSpec(Spec):
    skip: NonNegativeInt = 5
    steps: NonNegativeInt


_OWN_SIZES = ("transformer", "vae", "revision")
"""Keys of `model` that may bring another geometry than the variant's."""


class EarlySections(Spec):
    """The sections of the config that can be checked without importing torch."""

    model_config = ConfigDict(extra="ignore")

    seed: int
    trainer: TrainerSpec
    data: DataSpec
    optim: OptimSettings
    checkpoint: CheckpointSpec
    ema: EmaSpec
    slurm: SlurmSpec
    log: LogSpec
    profile: ProfileSpec

    @field_validator("trainer", mode="before")
    @classmethod
    def _any_count_for_auto(cls, trainer: Any) -> object:
        if not isinstance(trainer, dict):
            return trainer
        return trainer | {k: 1 for k in ("devices", "num_nodes") if trainer.get(k) in ("auto", -1)}


def check_early(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Raise what `Config` would for these sections. `defaults` are the variant's, by dotted key."""
    early, model = EarlySections.model_validate(settings), settings["model"]
    grid = {k.removeprefix("grid."): v for k, v in defaults.items() if k.startswith("grid.")}
    is_the_variants = model.get("pretrained") == defaults.get("model.pretrained")
    if grid and is_the_variants and not any(map(model.get, _OWN_SIZES)):
        early.data.check_shapes(Geometry(latents=cast(Any, None), **grid))  # sizes need no latents
