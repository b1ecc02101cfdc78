"""The config's sections that need no torch, so that the commonest mistakes are refused at once.

`Config` checks them again afterwards, with the model's own geometry.
"""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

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

from videodit.core.shapes import Geometry
from videodit.core.spec import Moment, Pattern, Spec
from videodit.data.spec import DataSpec
from videodit.files.paths import location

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

    compile: bool | Literal["auto"] = "auto"
    """`auto` is off, until `runs.settings.with_data` has decided it."""
    attention: Literal["auto", "flash", "cudnn", "efficient", "flash3", "math"] = "auto"
    sparse_attention: Literal["auto", "fastvideo", "flex", "gathered"] = "auto"
    deterministic: bool
    tf32: bool | None

    @property
    def kept(self) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
        """The activations that stay on the device, and on the host. None if all of them stay."""
        if self.activation_checkpointing == "custom":
            return self.keep_activations, self.offload_activations
        return _PRESETS.get(self.activation_checkpointing)

    @property
    def can_compile(self) -> bool:
        """Whether a compiled block can keep the activations that these settings ask for."""
        on_device, on_host = self.kept or ((), ())
        if not (products := {*on_device, *on_host} - {"input"}):
            return True
        is_on_device = not on_host and self.offload_weights != "blocks"
        return is_on_device and products <= {"attention", "matmul"}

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
        if self.compile is True and not self.can_compile:
            raise ValueError(
                "a compiled block can keep `attention` and `matmul` on the device, or else have "
                "its input and weights offloaded: choose one of those, or remove trainer.compile"
            )
        return self


Beta = Annotated[float, Field(ge=0, lt=1)]
COMMON_OPTIONS = ("lr", "betas", "eps", "weight_decay")
"""The optimizer's arguments that have `optim` keys of their own."""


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
    fixed_codes: bool | Literal["auto"] = "auto"
    """`auto` is off, until `runs.settings.with_start` has found a calibrated `init_from`."""
    relative_lr: NonNegativeFloat = 1e-3

    @model_validator(mode="after")
    def _keys_have_an_effect(self) -> Self:
        if self.decay_fraction and self.schedule != "plateau":
            raise ValueError("optim.decay_fraction is for optim.schedule=plateau: remove it")
        if self.final_lr_ratio and not (
            self.decay_fraction or self.schedule in ("linear", "cosine")
        ):
            raise ValueError("optim.final_lr_ratio needs an lr that falls: set optim.schedule")
        if own := sorted(self.options.keys() & set(COMMON_OPTIONS)):
            raise ValueError(f"optim.options.{own[0]} has a key of its own: use optim.{own[0]}")
        return self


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


_BEST_IS = {
    "min": ("*loss*", "*/fid*", "*/fd_*", "*_time", "*_wait", "*_memory", "val/flicker"),
    "max": ("val/ms_ssim", "val/ssim", "val/psnr", "val/prompt_match", "perf/tflops", "perf/mfu"),
}


def best_of(metric: str) -> str | None:
    """Return `min` if lower values of a metric are better, `max` if higher, or None if unknown."""
    for direction, patterns in _BEST_IS.items():
        if any(fnmatchcase(metric, pattern) for pattern in patterns):
            return direction
    return None


class CheckpointSpec(Spec):
    every: NonNegativeInt
    keep: NonNegativeInt
    best: str | None
    best_is: Literal["auto", "max", "min"]
    optimizer: bool
    asynchronous: bool

    @property
    def best_is_least(self) -> bool:
        return (best_of(str(self.best)) if self.best_is == "auto" else self.best_is) == "min"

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
