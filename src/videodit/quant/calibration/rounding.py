"""Rounding the weights that share an input, so that their outputs change as little as possible.

With X the input and X' the rounded one, it minimises |X W^T - X' Q^T|^2 + ridge |Q - W|^2 over
the grid. That is a least-squares refit of W to X', and then rounding with error feedback (GPTQ;
Frantar et al., 2022) under a search of each block's scale. The bias takes up the mean error.
Given the outputs' gradients, later rows of the weight also make up for the error of earlier ones.
"""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from videodit.core.console import warn
from videodit.quant.int8 import Int8Tensor, group_for, rotate
from videodit.quant.int8_qat import Int8Gemm
from videodit.quant.kernels.rounding import select_rounding
from videodit.quant.linear import Gemm, Grid
from videodit.quant.nvfp4 import BLOCK
from videodit.quant.pairing import both_passes, mean_and_difference
from videodit.quant.products import pad_to
from videodit.quant.storage import PackedWeight

RIDGE = 0.01
"""The ridge, as a share of the inputs' mean square."""
ROWS_AT_ONCE = 8192
_PANEL = 16 * BLOCK  # the columns whose error is passed on in one product
_ROW_GROUPS = 6


class Rounded(NamedTuple):
    weight: PackedWeight
    """In NVFP4 and in FP8 its rows are padded to a multiple of 16."""
    bias: Tensor | None
    refit: float
    """The share of the refit that held-out rows supported, from 0 to 1."""


def round_layers(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    gemm: Gemm,
    sketches: Sequence[Tensor | None] = (),
    maxima: Sequence[Tensor | None] = (),
    *,
    in_pairs: bool = False,
) -> list[Rounded]:
    """Round layers that all take `x` [rows, K]. Its last eighth is held out, to judge the refit.

    `x` may be on the host: it goes to the weights' device a few rows at a time. `sketches` are
    the layers' own from `sensitivity.sketches`, if there are any. One of `maxima` fixes that
    layer's NVFP4 global scale, in place of its own largest value. With `in_pairs`, each two rows
    are guidance's two passes, and are rounded as a pair.
    """
    if isinstance(gemm, Int8Gemm) and gemm.rotates:
        return _round_rotated(x, weights, biases, in_pairs)
    dense = [pad_to(weight.float(), BLOCK) for weight in weights]
    held = 2 * max(1, len(x) // 16)  # whole pairs

    def with_rounded(rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for some in rows.split(ROWS_AT_ONCE):
            exact = pad_to(some.to(dense[0]), BLOCK)
            if in_pairs:
                passes = exact.unflatten(0, (-1, 2)).transpose(0, 1)
                seen = both_passes(gemm.rounded_input(mean_and_difference(passes)))
                yield exact, seen.transpose(0, 1).flatten(0, 1)
            else:
                yield exact, gemm.rounded_input(exact[None])[0]

    sums = sum(torch.stack([a.sum(dim=0), b.sum(dim=0)]) for a, b in with_rounded(x))
    means = torch.as_tensor(sums) / len(x)
    # A bias absorbs the mean, so the weights need only get the rest right.
    centre, centre_seen = means * all(bias is not None for bias in biases)
    hessian = dense[0].new_zeros(2 * [dense[0].shape[1]])
    pulls = [torch.zeros_like(weight.T) for weight in dense]
    for exact, seen in with_rounded(x[:-held]):
        centred = (seen - centre_seen) / (len(x) - held) ** 0.5
        noise = (exact - centre) / (len(x) - held) ** 0.5 - centred
        hessian.addmm_(centred.T, centred)
        for pull, weight in zip(pulls, dense, strict=True):
            pull.addmm_(centred.T, noise @ weight.T)
    order = _by_importance(hessian.diagonal())
    # The ridge is that of the uncentred inputs: a nearly constant one has next to no covariance.
    mean_square = float((hessian.diagonal() + centre_seen.square()).mean())
    hessian = hessian[order][:, order]
    factor = _upper_factor(hessian, mean_square)

    results = []
    exact, seen = next(with_rounded(x[-held:]))
    for weight, bias, pull, sketch, amax in zip_longest(dense, biases, pulls, sketches, maxima):
        change = torch.empty_like(weight)
        change[:, order] = _solve(factor, pull[order]).T
        error = (exact - centre - seen + centre_seen) @ weight.T
        share = _supported_share((seen - centre_seen) @ change.T, error)
        wanted = change.mul_(share).add_(weight)
        grid = gemm.grid(wanted, amax)
        if sketch is not None:
            packed = grid.packed(*_round_by_rows(wanted, factor, order, grid, sketch.to(wanted)))
        else:
            packed = grid.packed(*_round(wanted, factor, order, grid))
        if bias is not None:
            bias = bias + weight @ means[0] - packed.dequantize() @ means[1]
        results.append(Rounded(packed, bias, share))
    return results


def _round_rotated(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], in_pairs: bool
) -> list[Rounded]:
    """Round to rotated INT8, which is plain INT8 of the rotated input and weights."""
    width, results = x.shape[1], []
    rows, *rotated = (rotate(t.float(), group_for(width)) for t in (x, *weights))
    for found in round_layers(rows, rotated, biases, Int8Gemm(rotates=False), in_pairs=in_pairs):
        codes, scale = vars(found.weight).values()
        results.append(found._replace(weight=Int8Tensor(codes[:, :width].contiguous(), scale)))
    return results


def _supported_share(correction: Tensor, error: Tensor) -> float:
    """Return the multiple of a correction, from 0 to 1, that leaves the least of an error."""
    return float(((correction * error).sum() / correction.square().sum()).nan_to_num(0).clamp(0, 1))


def _by_importance(energy: Tensor) -> Tensor:
    """Order the columns from the strongest input down, keeping each block of 16 together."""
    blocks = energy.view(-1, BLOCK)
    columns = blocks.argsort(dim=1, descending=True, stable=True)
    columns += BLOCK * torch.arange(len(blocks), device=energy.device)[:, None]
    return columns[blocks.sum(dim=1).argsort(descending=True, stable=True)].flatten()


def _upper_factor(hessian: Tensor, mean_square: float) -> Tensor:
    """Return the upper triangular R for which R R^T is the Hessian plus the ridge."""
    flipped, ridge = hessian.flip(0, 1), RIDGE * (mean_square or 1.0)
    while True:
        flipped.diagonal().add_(ridge)
        lower, failed = torch.linalg.cholesky_ex(flipped)
        if not failed:
            return lower.flip(0, 1)
        warn("a layer's inputs are too alike for error feedback, so its ridge is raised tenfold")
        ridge *= 10


def _solve(factor: Tensor, right: Tensor) -> Tensor:
    half = torch.linalg.solve_triangular(factor, right, upper=True)
    return torch.linalg.solve_triangular(factor.T, half, upper=False)


def _round_by_rows(
    weight: Tensor, factor: Tensor, order: Tensor, grid: Grid, sketch: Tensor
) -> tuple[Tensor, Tensor]:
    """Round groups of rows in turn, the costliest first, each towards undoing the earlier errors.

    An error E costs |S E|^2, and a ridge that is larger the more S falls short of full rank. The
    remaining rows' best answer to the errors so far is then a solve of the size of S's rows.
    """
    energy = sketch.square().sum(dim=0)
    ridge = (0.1 + 0.25 * len(weight) / len(sketch)) * energy + 1e-4 * energy.mean() + 1e-30
    if len(sketch) > len(weight):  # a square matrix has the same costs
        sketch = torch.linalg.qr(sketch, mode="r").R
    whitened = sketch / ridge.sqrt()
    remaining = torch.eye(len(sketch), device=sketch.device).addmm_(whitened, whitened.T)
    reached = weight.new_zeros(len(sketch), weight.shape[1])
    codes, scales = torch.empty_like(weight), torch.empty_like(weight[:, ::BLOCK])
    ranked = (energy * weight.square().sum(dim=1)).argsort(descending=True, stable=True)
    for rows in ranked.chunk(_ROW_GROUPS):
        own = whitened[:, rows]
        answer = torch.linalg.solve(remaining, own).T @ reached / ridge[rows, None].sqrt()
        codes[rows], scales[rows] = found = _round(weight[rows] + answer, factor, order, grid)
        values = found[0] * found[1].repeat_interleave(BLOCK, dim=1)
        reached.addmm_(sketch[:, rows], weight[rows] - values)
        remaining.addmm_(own, own.T, alpha=-1)
    return codes, scales


def _round(weight: Tensor, factor: Tensor, order: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Round the columns in `order`, each towards making up for the error of those before it.

    It returns the codes' values [N, K] and their scales [N, K/16].
    """
    errors = weight.T[order].contiguous()  # [K, N]: each column, and once rounded its error
    codes = errors.clone()  # what each column should become, and once rounded its codes
    scales = errors.new_empty(len(order) // BLOCK, len(weight))
    feedback, cost = factor / factor.diagonal(), factor.diagonal().square()
    round_block = select_rounding(weight, grid)
    for panel in range(0, len(order), _PANEL):
        end = min(panel + _PANEL, len(order))
        codes[panel:end] += feedback[:panel, panel:end].T @ errors[:panel]
        for start in range(panel, end, BLOCK):
            own = slice(start, start + BLOCK)
            wanted, scale = codes[own], scales[start // BLOCK]
            wanted.addmm_(feedback[panel:start, own].T, errors[panel:start])
            round_block(grid, errors[own], wanted, feedback[own, own], cost[own], scale)
    return codes[order.argsort()].T.contiguous(), scales[order[::BLOCK].argsort()].T.contiguous()
