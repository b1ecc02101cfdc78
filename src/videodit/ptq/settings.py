"""What a user asks of `videodit quantize`, and the settings that follow for one model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from pydantic import Field, PositiveInt, field_validator

from videodit.core.spec import Spec
from videodit.export.packed import PackedFormat
from videodit.lora.adapter import AdapterFile
from videodit.quant.calibration.effort import EFFORTS, Effort
from videodit.quant.recipe import LinearRecipe

_UNITS = {"K": 10**3, "M": 10**6, "G": 10**9}


class QuantizeOptions(Spec):
    """The flags of `videodit quantize`, and the keyword arguments of `Model.quantize`."""

    prompts: Path | tuple[str, ...] = ()
    to: Literal["nvfp4", "fp8", "int8"] = "nvfp4"
    format: PackedFormat | None = None
    effort: str = "standard"
    samples: int | None = None
    rank: int = Field(default=0, ge=0)
    """The rank of a branch beside each packed layer. With 0 the result is one stock file."""
    size: int | None = None
    """The most bytes that the transformers' files may take, if some layers are to be spared."""
    dtype: Literal["bf16", "fp32"] = "bf16"
    """The dtype in which the matrices that are not quantized are stored."""
    transformer_only: bool = False
    """Whether a pipeline for engines leaves out the encoders."""
    seeds: int | None = Field(default=None, ge=0, le=16)
    """The seeds of the report. With 0 there is none, and with None its budget decides."""
    devices: PositiveInt | Literal["auto"] = 1
    """How many processes sample, unless a launcher has started them. `auto` is one for each GPU."""
    offload: bool = False
    ignore_plan: bool = False
    """Whether to start even though the plan says that it does not fit."""
    force: bool = False
    check: bool = False
    """Whether to stop after the checks that need no weights."""

    @field_validator("effort")
    @classmethod
    def _is_known(cls, effort: str) -> str:
        if effort not in EFFORTS:
            raise ValueError(f"should be {' or '.join(EFFORTS)}")
        return effort

    @field_validator("size", mode="before")
    @classmethod
    def _in_bytes(cls, size: object) -> object:
        if not isinstance(size, str):
            return size
        if not (match := re.fullmatch(r"(\d+\.?\d*) ?([KMG])B", size.upper())):
            raise ValueError("is not a size such as 9.5GB or 800MB")
        return round(float(match[1]) * _UNITS[match[2]])

    @property
    def form(self) -> PackedFormat:
        """The format that was given, or else the default one."""
        return self.format or ("comfyui" if self.to == "int8" else "nvfp4")


@dataclass(frozen=True)
class Settings:
    """What to calibrate a model to, and on what."""

    recipe: LinearRecipe
    effort: Effort
    prompts: Sequence[str]
    rank: int
    has_pairs: bool
    """Whether an example is a guided step's two passes in one batch, and not one of them."""
    adapters: Sequence[AdapterFile]
    size: int | None
    dtype: torch.dtype
    mixes_formats: bool
    """Whether the file will hold FP8 layers beside NVFP4 ones as FP8, and not dense."""
    branch_copies: int = 1
    """How many files will hold the branch. vLLM-Omni needs one of its own."""
    offload: bool = False
    """Whether calibration holds one block at a time on the device."""
    offload_sampling: bool = False
    """Whether sampling and the report do."""
