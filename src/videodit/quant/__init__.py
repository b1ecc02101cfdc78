"""Low-precision training for any `nn.Module`.

>>> prepared = videodit.quant.prepare(model, "nvfp4_qat", include=r"^blocks\\.")
"""

from typing import Any

from pydantic import ValidationError
from torch import nn

from videodit.core.errors import UserError
from videodit.quant.attention import fp4_attention
from videodit.quant.attention_qat import AttentionQAT, NVFP4AttentionQAT
from videodit.quant.fp8 import FP8
from videodit.quant.int8 import Int8QAT
from videodit.quant.layers import Anatomy
from videodit.quant.mxfp4_training import MXFP4
from videodit.quant.nvfp4 import NVFP4Tensor, quantize_nvfp4
from videodit.quant.nvfp4_qat import NVFP4QAT
from videodit.quant.prepared import Prepared
from videodit.quant.recipe import Dense, Recipe

__all__ = [
    "FP8", "MXFP4", "NVFP4QAT", "AttentionQAT", "Dense", "Int8QAT", "NVFP4AttentionQAT",
    "NVFP4Tensor", "Prepared", "Recipe", "fp4_attention", "prepare", "quantize_nvfp4",
]  # fmt: skip

_RECIPES: dict[str, type[Recipe]] = {r.label: r for r in (NVFP4QAT, FP8, MXFP4, Int8QAT)}
_FOR_THE_TRAINER = {"start", "damping", "compute_dtype", "static_start", "calibration_steps"}


def prepare(
    model: nn.Module, recipe: str = "nvfp4_qat", *, include: str | None = None, **options: Any
) -> Prepared:
    """Make `model`'s linear layers train in low precision, in place.

    `include` is a regular expression, searched for in each layer's name; without it every
    `nn.Linear` is taken. Parameters and state-dict keys stay as they are, so an optimizer made
    earlier keeps working. `options` are the recipe's settings, such as `kernel="reference"`.
    """
    if recipe not in _RECIPES:
        raise UserError(
            f"there is no recipe {recipe!r}: use one of {', '.join(_RECIPES)}, and for attention "
            "call quant.fp4_attention"
        )
    if unusable := options.keys() & _FOR_THE_TRAINER:
        raise UserError(
            f"{' and '.join(sorted(unusable))} can only be set for videodit's trainer: in your own "
            "loop, call enable(), calibrating() or damp() on the result, and use torch.autocast"
        )
    try:
        settings = _RECIPES[recipe].model_validate({"include": include or None, **options})
    except ValidationError as error:
        problems = (" ".join([*map(str, p["loc"]), p["msg"]]) for p in error.errors())
        raise UserError(f"{recipe}: {'; '.join(problems)}") from None
    return settings.prepare(model, Anatomy.guess(model))
