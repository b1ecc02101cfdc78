"""The Recipe base classes: what a choice of `precision` does to a model."""

import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import NonNegativeInt, field_validator, model_validator
from torch import nn

from videodit.core.console import counted
from videodit.core.device import ComputeDtype
from videodit.core.errors import UserError
from videodit.core.spec import Component, Moment, Pattern, listed_in, steps_until
from videodit.quant.fp8_gemm import FP8Gemm
from videodit.quant.kernels.scaled_mm import select_product
from videodit.quant.linear import Gemm, GemmLinear, run_layer_by_layer, swap_linear
from videodit.quant.prepared import Prepared
from videodit.quant.storage import Storage

FUSED_LAYERS = (r"(.*attn1)\.to_[qkv]$", r"(.*)\.to_[kv]$", r"(.*)\.add_[kv]_proj$")
"""Under diffusers' names, the projections of one attention that take the same input."""
LAYER_KEYS = (
    "layers", "include", "exclude", "first_blocks", "last_blocks", "edge_precision", "fp8_layers",
)  # fmt: skip
"""The settings of a precision that choose its layers."""


@dataclass(frozen=True)
class Anatomy:
    """What a precision needs to know of a model. Its patterns are searched for in module names."""

    sets: Mapping[str, str] = field(default_factory=lambda: {"all": ""})
    """A pattern for each named set of linears. The first is the default."""
    blocks: Sequence[nn.Module] = ()
    attention: str | None = None
    """A pattern for the modules whose attention may be quantized. Each is given a `core`."""
    idle: str | None = None
    """A pattern for layers whose results are never used, which stay dense even if chosen."""
    fused: Sequence[str] = FUSED_LAYERS
    """Patterns for the linears that serving engines join. See `fused_groups`."""

    @classmethod
    def guess(cls, model: nn.Module) -> "Anatomy":
        """Describe any model, taking its `nn.ModuleList` with the most parameters as the blocks."""
        lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
        lists.sort(key=lambda found: sum(p.numel() for p in found.parameters()))
        return cls(blocks=list(lists[-1]) if lists else ())

    def pattern_of(self, name: str | None) -> str:
        """Return the pattern of a named set of linears, or of the default set for None."""
        if name is not None and name not in self.sets:
            raise UserError(
                f"layers={name} is not a layer set of this model: use {', '.join(self.sets)}"
            )
        return self.sets[name or next(iter(self.sets))]

    def edge_modules(self, first: int, last: int) -> set[nn.Module]:
        """Return every module inside the `first` and `last` blocks."""
        if (first or last) and first + last >= len(self.blocks):
            raise UserError(
                f"first_blocks={first} and last_blocks={last} leave none of the model's "
                f"{len(self.blocks)} blocks: lower them"
            )
        edges = [*self.blocks[:first], *self.blocks[len(self.blocks) - last :]]
        return {module for block in edges for module in block.modules()}


def fused_groups(names: Iterable[str], patterns: Sequence[str]) -> list[list[str]]:
    """Group the layers whose first matching pattern is the same, and captures the same text."""
    groups = defaultdict(list)
    for name in names:
        if found := next(filter(None, (re.match(pattern, name) for pattern in patterns)), None):
            groups[found.re, found[1]].append(name)
    return [group for group in groups.values() if len(group) > 1]


def choose_linears(model: nn.Module, include: str, exclude: str | None) -> dict[str, nn.Module]:
    """Return the plain linears that match `include` and not `exclude`, by name."""
    # Subclasses are left alone: they have a forward of their own or, like the projection inside
    # nn.MultiheadAttention, are never called.
    linears = {n: m for n, m in model.named_modules() if type(m) in (nn.Linear, GemmLinear)}
    chosen = _matching("include", include, linears, "linear layer of the model")
    if exclude is not None:
        left_out = _matching("exclude", exclude, chosen, "layer that is included")
        chosen = {name: layer for name, layer in chosen.items() if name not in left_out}
        if not chosen:
            raise UserError(f"exclude={exclude!r} leaves no layer to quantize: narrow it")
    if taken := [name for name, layer in chosen.items() if isinstance(layer, GemmLinear)]:
        raise UserError(f"layer {taken[0]!r} is already quantized: prepare each layer once")
    return chosen


def _matching(key: str, text: str, layers: dict[str, nn.Module], what: str) -> dict[str, nn.Module]:
    """Return the layers that a pattern matches. Raise UserError if any entry of it matches none."""
    try:
        pattern = re.compile(text)
    except re.error as error:
        raise UserError(f"{key}={text!r} is not a regular expression: {error}") from None
    missed = [entry for entry in listed_in(text) if not any(re.search(entry, n) for n in layers)]
    if not missed:
        return {name: layer for name, layer in layers.items() if pattern.search(name)}
    names = ", ".join(list(layers)[:3] + list(layers)[3:][-3:])
    hint = f"the {len(layers)} linears have names such as {names}" if layers else "it has none"
    raise UserError(f"{key}={missed[0]!r} matches no {what}: {hint}")


class Recipe(Component):
    """The base class of the `precision` group: a number format's settings, and how to apply it.

    A model's own parameters and state-dict keys are the same under every recipe. Other packages
    ask it what it can do, by the members below, and never which class it is.
    """

    label: ClassVar[str]
    """The precision's name in run folders and messages."""
    format_name: ClassVar[str] = ""
    """The name of its linears' number format, if `videodit quantize` makes that format too."""
    quantizes: ClassVar[bool] = True
    """Whether it rounds anything at all."""
    is_yardstick: ClassVar[bool] = False
    """Whether it is the format that reports set the others against."""
    block_size: ClassVar[int] = 1
    """How many neighbours along a linear's axis share a scale, and so must stay on one rank."""
    changes_attention: ClassVar[bool] = False
    """Whether it quantizes attention, which rules out `strategy.ring`."""

    compute_dtype: ComputeDtype = "auto"
    start: Moment = 0
    """How long to train dense first, in steps or as a fraction of the run."""

    def steps_before_qat(self, max_steps: int) -> int:
        """Return the number of steps before quantization begins."""
        return steps_until(self.start, max_steps)

    def static_scale_steps(self, max_steps: int) -> range:
        """Return the steps that set the static activation scales, if there are any."""
        return range(0)

    def damping_rate(self, progress: float, lr: float) -> float:
        """Return how far a step pulls NVFP4 weights to their codes. `lr` is the run's peak."""
        return 0.0

    @property
    def storage(self) -> Storage | None:
        """How exports store its linears, other than any in FP8. None if they cannot be packed."""
        return None

    @property
    def can_leave_inputs_dense(self) -> bool:
        """Whether it rounds inputs that `validation.dense_first_steps` can leave unrounded."""
        return False

    @property
    def has_static_scales(self) -> bool:
        """Whether its activation scales are calibrated, and must be known before it is served."""
        return False

    @property
    def fuses_scales(self) -> bool:
        """Whether layers that engines join share a scale, and so read each other's weights."""
        return False

    @property
    def keeps_calibrated_scales(self) -> bool:
        """Whether it can train on, and serve, the block scales that calibration chose."""
        return False

    @property
    def runs_other_formats(self) -> bool:
        """Whether it is fine enough to serve weights that were packed in another format."""
        return False

    def with_static_scales(self) -> Self:
        """Return the same precision with static activation scales, if it has such a setting."""
        return self

    def with_dynamic_scales(self) -> Self:
        """Return the same precision with activation scales that follow each sample."""
        return self

    @property
    def leaves_fusing_open(self) -> bool:
        """Whether a new run is to decide `fuses_scales`."""
        return False

    def with_fused_scales(self, fused: bool = True) -> Self:
        """Return the same precision with this `fuses_scales`, if it has such a setting."""
        return self

    def check_diagnostics(self) -> None:
        """Raise ValueError unless its layers can report their rounding errors."""
        raise ValueError("log.quantization_every needs a precision with quantized linears")

    @abstractmethod
    def prepare(self, model: nn.Module, anatomy: Anatomy) -> Prepared:
        """Change `model` in place, and return the switches for what was changed."""

    @abstractmethod
    def describe(self, device: torch.device) -> str:
        """Name the format and its kernel for the banner. Raise UserError if that cannot run."""

    def identity(self) -> dict[str, Any]:
        """Return the settings that a resume must keep. Kernels agree, so those may change."""
        return {key: v for key, v in super().identity().items() if not key.endswith("kernel")}


class Dense(Recipe):
    """The precision with no quantization, in bf16 or fp32."""

    label: ClassVar[str] = "dense"
    quantizes: ClassVar[bool] = False

    @field_validator("start")
    @classmethod
    def _nothing_to_delay(cls, start: int | float) -> int | float:
        if start:
            raise ValueError("has no effect on a dense run: remove it, or use precision=nvfp4_qat")
        return start

    def prepare(self, model: nn.Module, anatomy: Anatomy) -> Prepared:
        return Prepared()

    def describe(self, device: torch.device) -> str:
        return "dense"


class LinearRecipe(Recipe):
    """A precision that replaces the GEMM of linear layers, with the settings that choose those."""

    layers: str | None = None
    include: Pattern | None = None
    exclude: Pattern | None = None
    first_blocks: NonNegativeInt = 0
    last_blocks: NonNegativeInt = 0
    edge_precision: Literal["bf16", "fp8"] = "bf16"
    fp8_layers: Pattern | None = None

    @model_validator(mode="after")
    def _layers_are_chosen_once(self) -> Self:
        if self.layers is not None and self.include is not None:
            raise ValueError("layers and include both choose the layers: set only one of them")
        if self.edge_precision == "fp8" and not (self.first_blocks or self.last_blocks):
            raise ValueError("edge_precision has no effect without first_blocks or last_blocks")
        return self

    @abstractmethod
    def gemm(self) -> Gemm:
        """Return a new `Gemm` for one layer."""

    def storage_of(self, gemm: Gemm) -> Storage | None:
        """Return how exports store one of its Gemms. A Gemm may leave that to its recipe."""
        return gemm.storage

    @property
    def storage(self) -> Storage | None:
        return self.storage_of(self.gemm())

    def check_diagnostics(self) -> None:
        if (kind := type(self.gemm())).roundings is Gemm.roundings:
            raise ValueError(
                f"log.quantization_every needs {kind.__name__}.roundings(x, weight, spread): write "
                "it, to return a Rounding for `input` and for `weight`, or remove the setting"
            )

    @abstractmethod
    def describe_gemm(self, device: torch.device) -> str:
        """Name the format and the kernel that will run on this device, for the banner."""

    def describe(self, device: torch.device) -> str:
        ends = {"first": self.first_blocks, "last": self.last_blocks}
        edges = " and ".join(f"the {end} {counted(n, 'block')}" for end, n in ends.items() if n)

        def fp8() -> str:
            # Its self-test must run now: inside a block, checkpointing would record its products.
            return f"FP8, kernel: {select_product(device, 'auto', False)}"

        parts = [self.describe_gemm(device)]
        if edges:
            kept = fp8() if self.edge_precision == "fp8" else "the compute dtype"
            parts.append(f"{edges} in {kept}")
        if self.fp8_layers:
            parts.append(f"some layers in {fp8()}")
        return "; ".join(parts)

    def prepare(self, model: nn.Module, anatomy: Anatomy) -> Prepared:
        include = anatomy.pattern_of(self.layers) if self.include is None else self.include
        chosen = choose_linears(model, include, self.exclude)
        idle = tuple(name for name in chosen if anatomy.idle and re.search(anatomy.idle, name))
        if not (chosen := {name: layer for name, layer in chosen.items() if name not in idle}):
            raise UserError(f"the chosen layers, such as {idle[0]}, are all idle: choose others")
        edges = anatomy.edge_modules(self.first_blocks, self.last_blocks)
        if edges.issuperset(chosen.values()):
            raise UserError("all the chosen layers are in first_blocks or last_blocks: lower them")
        gemms: dict[str, Gemm] = {}
        in_fp8 = (
            _matching("fp8_layers", self.fp8_layers, chosen, "chosen layer")
            if self.fp8_layers
            else {}
        )
        for name, layer in chosen.items():
            if name in in_fp8:
                gemms[name] = FP8Gemm()
            elif layer not in edges:
                gemms[name] = gemm = self.gemm()
                gemm.input_group, gemm.storage = 1 + hash(self) % 2**62, self.storage_of(gemm)
            elif self.edge_precision == "fp8":
                gemms[name] = FP8Gemm()
        for name, gemm in gemms.items():
            swap_linear(chosen[name], gemm)
        run_layer_by_layer(model)
        return Prepared(gemms, idle=idle)
