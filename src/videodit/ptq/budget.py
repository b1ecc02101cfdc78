"""The size of `quantize`'s smallest file, the layers that hurt most, and what `--size` spares."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from videodit.assembly import meta_model
from videodit.core.errors import UserError
from videodit.models.denoiser import Denoiser
from videodit.models.family import Family
from videodit.ptq.settings import Settings
from videodit.quant.calibration.effort import RANKED_FOR_REPORT
from videodit.quant.calibration.sensitivity import DENSE, Costs, sensitivities, spend
from videodit.quant.calibration.tuning import Example
from videodit.quant.fp8_gemm import FP8Gemm
from videodit.quant.nvfp4 import BLOCK
from videodit.quant.recipe import LinearRecipe
from videodit.quant.storage import without_mixing

_RANKING_PASSES = 8
"""How many examples rank the layers for `--size`."""
_RANKED_LAYERS = 12
_BF16_BYTES = 2
_HEADER_BYTES, _RECORD_BYTES = 214, 40_000
"""Allowances for what a file says of each tensor, with eight checksums, and of the run."""
_CHECKSUM_SHARE = 2e-6
"""What the further checksums of large tensors take of a file."""


def smallest_bytes(family: Family, settings: Settings) -> float:
    """Return the size of the model with no layer spared, with its branch and its folds.

    Raise UserError if that is over the budget, or if the branch would undo the packing.
    """
    smallest, per_rank, spared, widths = 0.0, 0, 0.0, []
    for expert in family.experts():
        model, prepared = meta_model(family, settings.recipe, expert)
        packed = {name: gemm.storage for name, gemm in prepared.gemms.items() if gemm.storage}
        packed = packed if settings.mixes_formats else without_mixing(packed)
        for name, parameter in model.named_parameters():
            gemm = prepared.gemms.get(layer := name.removesuffix(".weight"))
            if gemm and parameter.shape[1] % BLOCK:
                raise UserError(
                    f"{name} has {parameter.shape[1]} inputs, which a packed file cannot hold: "
                    "leave it out with precision.exclude"
                )
            if gemm:
                widths.append(min(parameter.shape))
                per_rank += _BF16_BYTES * sum(parameter.shape)
                spared += parameter.numel() * (_BF16_BYTES - gemm.bytes_per_weight)
                smallest += 2 * _HEADER_BYTES * settings.branch_copies * bool(settings.rank)
                smallest += 3 * (4 * parameter.shape[1] + _HEADER_BYTES)  # its input's folds
            if name.endswith(".weight") and (gemm or parameter.ndim == 1):  # and its output's
                smallest += 2 * (4 * len(parameter) + _HEADER_BYTES)
            is_matrix = parameter.ndim > 1 and name.endswith(".weight")
            if layer not in packed:
                gemm = None
            each = gemm.bytes_per_weight if gemm else settings.dtype.itemsize if is_matrix else 4
            smallest += parameter.numel() * each + _HEADER_BYTES
            if gemm:  # FP8's scale for each row, and the headers of the scales
                smallest += 4 * len(parameter) + 4 * _HEADER_BYTES
        smallest += _RECORD_BYTES
    if settings.rank and settings.rank * per_rank >= spared:
        limit = math.ceil(spared / per_rank) - 1
        usual = max(1, round(0.02 * statistics.median(widths)))
        raise UserError(
            f"--rank={settings.rank} would make these layers as large as they are in bf16: use at "
            f"most {limit}, or {usual} for about 2% of their width"
        )
    smallest += settings.rank * per_rank * settings.branch_copies
    smallest += _CHECKSUM_SHARE * (settings.size or 0)
    if settings.size is not None and settings.size < smallest:
        raise UserError(
            f"--size is too small: the smallest model takes {smallest / 1e9:.4g}GB"
            + (" with its branch, so raise it or lower --rank" if settings.rank else "")
        )
    return smallest


def within_budget(
    denoiser: Denoiser, examples: Mapping[str, Sequence[Example]], settings: Settings
) -> tuple[LinearRecipe, dict[str, Any]]:
    """Return the recipe that spares the costliest layers, and the worst of the rest for the report.

    A layer has one format in all experts.
    """
    smallest = smallest_bytes(denoiser.family, settings)
    passes = _RANKING_PASSES if settings.size else math.ceil(RANKED_FOR_REPORT / len(examples))
    recipe, costs, sizes = settings.recipe, Costs(), Counter[str]()
    formats, leaders = {recipe.label: recipe.gemm()}, dict[str, str]()
    is_under_fp8 = recipe.gemm().bytes_per_weight < FP8Gemm.bytes_per_weight
    if settings.size and settings.mixes_formats and is_under_fp8:
        formats["fp8"] = FP8Gemm()
    for expert, fit in examples.items():
        _, prepared = meta_model(denoiser.family, recipe, expert)
        own = [name for name, gemm in prepared.gemms.items() if gemm.input_group]  # no edge layer
        layers: dict[str, Any] = {n: denoiser.get_submodule(f"{expert}.{n}") for n in own}
        # Layers that an engine fuses have one format, and count as the first of them.
        leaders |= {n: n for n in own} | {n: group[0] for group in prepared.fused for n in group}
        for name, layer in layers.items():
            sizes[leaders[name]] += layer.in_features * layer.out_features
        for (name, label), cost in sensitivities(layers, formats, fit[:passes]).items():
            costs[leaders[name], label] += cost
    prices = {label: gemm.bytes_per_weight for label, gemm in formats.items()}
    prices[DENSE] = settings.dtype.itemsize
    chosen = spend(costs, sizes, prices, (settings.size or smallest) - smallest)
    left = Counter({name: costs[name, label] for name, label in chosen.items() if label != DENSE})
    total = left.total()
    worst = [
        {
            "name": " + ".join(
                [name, *(n.rpartition(".")[2] for n in leaders if leaders[n] == name != n)]
            ),
            "share": cost / total,
            "bytes": round(sizes[name] * (prices[DENSE] - prices[chosen[name]])),
        }
        for name, cost in left.most_common(_RANKED_LAYERS)
        if 0 < total < math.inf
    ]
    ranking = {"worst_layers": worst, "budget": math.ceil(settings.size or smallest)}
    if settings.size is None:
        return recipe, ranking
    if set(chosen.values()) == {DENSE}:
        raise UserError("--size leaves room for every layer to stay dense: lower it")

    def adding(pattern: str | None, label: str) -> str | None:
        return with_layers(pattern, [name for name, n in leaders.items() if chosen[n] == label])

    changes = {"exclude": adding(recipe.exclude, DENSE)}
    if len(formats) > 1:
        changes["fp8_layers"] = adding(recipe.fp8_layers, "fp8")
    fused = {first for name, first in leaders.items() if name != first}
    if recipe.fuses_scales and all(chosen[first] != recipe.label for first in fused):
        recipe = recipe.with_fused_scales(False)  # no group is left that would share a scale
    return recipe.model_copy(update=changes), ranking


def with_layers(pattern: str | None, layers: Sequence[str]) -> str | None:
    """Return a pattern that also matches exactly these layers."""
    exact = f"^({'|'.join(map(re.escape, layers))})$" if layers else None
    return "|".join(filter(None, [pattern, exact])) or None
