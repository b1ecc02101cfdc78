"""Low-precision training for any `nn.Module`.

>>> prepared = videodit.quant.prepare(model, "nvfp4_qat", include=r"^blocks\\.")
"""

from typing import Any

from pydantic import ValidationError
from torch import nn

from videodit.core.errors import UserError
from videodit.quant.attention import fp4_attention
from videodit.quant.attention_qat import AttentionQAT, NVFP4AttentionQAT
from videodit.quant.calibration.any_module import calibrate
from videodit.quant.fp8 import FP8
from videodit.quant.int8_qat import Int8QAT
from videodit.quant.low_rank import Factors
from videodit.quant.mxfp4 import MXFP4
from videodit.quant.nvfp4 import NVFP4Tensor, quantize_nvfp4
from videodit.quant.nvfp4_qat import NVFP4QAT
from videodit.quant.pairing import paired
from videodit.quant.prepared import Prepared
from videodit.quant.recipe import Anatomy, Dense, Recipe

__all__ = [
    "FP8", "MXFP4", "NVFP4QAT", "AttentionQAT", "Dense", "Int8QAT", "NVFP4AttentionQAT",
    "NVFP4Tensor", "Prepared", "Recipe", "calibrate", "fp4_attention", "paired", "prepare",
    "quantize_nvfp4",
]  # fmt: skip

_RECIPES: dict[str, type[Recipe]] = {r.label: r for r in (NVFP4QAT, FP8, MXFP4, Int8QAT)}
_FOR_THE_TRAINER = {"start", "damping", "compute_dtype", "static_start", "calibration_steps"}


def prepare(
    model: nn.Module,
    recipe: str | Recipe = "nvfp4_qat",
    *,
    include: str | None = None,
    rank: int = 0,
    **options: Any,
) -> Prepared:
    """Make `model`'s linear layers train in low precision, in place.

    `recipe` is the name of a shipped precision, or a `Recipe` object such as one of your own.
    `options` are its settings, such as `kernel="reference"`, and replace those of an object.
    `include` is a regular expression, searched for in each layer's name; without it every
    `nn.Linear` is taken. Parameters and state-dict keys stay as they are, so an optimizer made
    earlier keeps working, unless a recipe of your own adds parameters. So does a `rank`, which
    gives each layer a branch of zeros, to load what `calibrate` made with that rank.
    """
    if isinstance(recipe, Recipe):
        kind, settings = type(recipe), dict(recipe)
        del settings["target"]
        asked_for = {*options, *recipe.changed(*(settings.keys() & _FOR_THE_TRAINER))}
    elif isinstance(recipe, str) and recipe in _RECIPES:
        kind, settings, asked_for = _RECIPES[recipe], {}, set(options)
    else:
        raise UserError(
            f"there is no recipe {recipe!r}: use one of {', '.join(_RECIPES)} or an instance of a "
            "Recipe class, and for attention call quant.fp4_attention"
        )
    if unusable := asked_for & _FOR_THE_TRAINER:
        raise UserError(
            f"{' and '.join(sorted(unusable))} can only be set for videodit's trainer: in your own "
            "loop, call enable(), calibrating() or damp() on the result, and use torch.autocast"
        )
    if include:
        settings["include"] = include
    try:
        checked = kind.model_validate(settings | options)
    except ValidationError as error:
        problems = (" ".join([*map(str, p["loc"]), p["msg"]]) for p in error.errors())
        name = recipe if isinstance(recipe, str) else kind.__name__
        raise UserError(f"{name}: {'; '.join(problems)}") from None
    prepared = checked.prepare(model, Anatomy.guess(model))
    for layer in map(model.get_submodule, prepared.gemms if rank else ()):
        layer.branch = Factors.to_train(layer.get_parameter("weight"), rank)
        for factor in layer.branch.parameters():
            nn.init.zeros_(factor)
    return prepared
