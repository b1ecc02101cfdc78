"""Low-precision training for any `nn.Module`.

>>> prepared = videodit.quant.prepare(model, "nvfp4_qat", include=r"^blocks\\.")
"""

from typing import Any

from torch import nn

from videodit.core.errors import UserError
from videodit.quant.nvfp4 import NVFP4Tensor, quantize_nvfp4
from videodit.quant.nvfp4_qat import NVFP4QAT
from videodit.quant.recipe import Dense, Prepared, Recipe

__all__ = ["NVFP4QAT", "Dense", "NVFP4Tensor", "Prepared", "Recipe", "prepare", "quantize_nvfp4"]

_RECIPES: dict[str, type[Recipe]] = {"nvfp4_qat": NVFP4QAT}


def prepare(
    model: nn.Module, recipe: str = "nvfp4_qat", *, include: str | None = None, **options: Any
) -> Prepared:
    """Make `model`'s linear layers train in low precision, in place.

    `include` is a regular expression, searched for in each layer's name; without it every
    `nn.Linear` is taken. Parameters and state-dict keys stay as they are, so an optimizer made
    earlier keeps working. `options` are the recipe's settings, such as `kernel="reference"`.
    """
    if recipe not in _RECIPES:
        raise UserError(f"there is no recipe {recipe!r}: use one of {', '.join(_RECIPES)}")
    if unusable := options.keys() & {"start", "compute_dtype"}:
        raise UserError(
            f"{' and '.join(sorted(unusable))} can only be set for videodit's trainer: in your own "
            "loop, call enable() on the result and use torch.autocast"
        )
    return _RECIPES[recipe](**options).prepare(model, default_include=include or "")
