"""Choosing the precision in which a model is packed or calibrated, given the one that it has."""

from collections.abc import Mapping
from typing import Any, TypeVar

from videodit.core.errors import UserError
from videodit.quant.attention_qat import NVFP4AttentionQAT
from videodit.quant.fp8 import FP8
from videodit.quant.int8_qat import Int8QAT
from videodit.quant.nvfp4_qat import NVFP4QAT
from videodit.quant.recipe import Dense, LinearRecipe, Recipe

R = TypeVar("R", bound=Recipe)

_LAYER_CHOICE = {"compute_dtype", "layers", "include", "exclude", "first_blocks", "last_blocks"}


def for_export(recipe: Recipe, form: str) -> tuple[Recipe, str]:
    """Return the precision and the format of a packed export. Raise UserError if there is none.

    `packed` stands for the precision's own format. `comfyui` holds a shipped one that it has no
    layout for as dense weights, and the others round it to NVFP4.
    """
    if storage := recipe.storage:
        if form == "packed":
            return recipe, storage.formats[0]
        if form in storage.formats:
            return recipe, form
    if form not in ("comfyui", "packed") and not isinstance(recipe, NVFP4QAT | FP8):
        return with_nvfp4_linears(recipe), form
    gemm = recipe.gemm() if isinstance(recipe, LinearRecipe) else None
    if gemm is None or not gemm.overridden:
        if form == "packed":
            raise UserError(
                f"precision={recipe.label} has no packed format of its own: use --format nvfp4"
            )
        return recipe, form
    name = type(gemm).__name__
    if storage:
        raise UserError(f"only videodit reads the format of {name}: use --format packed")
    write = "a pack(weight) that returns the NVFP4Tensor which its forward pass uses"
    if not isinstance(recipe, NVFP4QAT):
        write = "a pack(weight) that returns a PackedWeight, and `storage = Storage(THAT_CLASS)`"
    raise UserError(
        f"{name} does not say how it is stored, so no layer can be packed: give it {write}, as in "
        "docs/extending.md, or use --format diffusers for the master weights"
    )


def for_calibration(recipe: Recipe, to: str) -> LinearRecipe:
    """Return the model's own precision if it is `to` as shipped, or one with the same layers."""
    layers = recipe.model_dump(include=_LAYER_CHOICE)
    if to == "int8":
        return _shipped(Int8QAT, layers)
    is_same_format = recipe.format_name.lower() == to
    if is_same_format and isinstance(recipe, LinearRecipe) and not recipe.gemm().overridden:
        is_unit = isinstance(recipe, NVFP4QAT) and recipe.activation_scale == "unit"
        return recipe.with_dynamic_scales() if is_unit else recipe
    if to == "nvfp4":
        return with_nvfp4_linears(recipe).model_copy(update=layers)
    return _shipped(FP8, layers)


def with_nvfp4_linears(recipe: Recipe) -> NVFP4QAT:
    """Return an NVFP4 recipe for a model that trained without one, keeping any FP4 attention."""
    kind = NVFP4AttentionQAT if recipe.changes_attention else NVFP4QAT
    shared = {"compute_dtype", "attention", "attention_kernel"}
    return _shipped(kind, recipe.model_dump(include=shared))


def without_rounding(recipe: Recipe) -> Dense:
    """Return the dense precision of the same compute dtype."""
    return _shipped(Dense, {"compute_dtype": recipe.compute_dtype})


def calibrated_format(settings: Mapping[str, Any]) -> tuple[str, bool]:
    """Return a calibrated model's format, and whether a run can train on its scales.

    It goes by the keys of the saved precision, since a run does not import that class.
    """
    if "layers" not in settings:  # a dense export
        return "a low-rank branch that it has merged", False
    if "activation_scale" in settings:
        return NVFP4QAT.format_name, True
    return (Int8QAT if "rotate" in settings else FP8).format_name, False


def _shipped(kind: type[R], settings: dict[str, Any]) -> R:
    return kind.model_validate({"_target_": f"videodit.quant.{kind.__name__}"} | settings)
