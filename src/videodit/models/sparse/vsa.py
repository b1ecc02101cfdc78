"""VSA itself, its masked reference, the choice of its kernel, and its rising schedule."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._python_dispatch import _disable_current_modes

from videodit.core.console import warn
from videodit.core.device import Compute
from videodit.core.errors import UserError, first_line
from videodit.core.seeding import generator
from videodit.models.sparse.kernels import KERNELS
from videodit.models.sparse.tiles import EDGE, TILE, Grid, Tiling, tile_sums

GATE = "to_gate_compress"
"""The name of the linear in each block that weighs the coarse branch."""
_RISE = 0.03


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None = None,
    *,
    tiling: Tiling,
    dense: Callable[[Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    """Return VSA. Each tensor is [B, tokens, heads, head width], with its tokens in raster order.

    The tiles' means attend to each other. Each tile's tokens then attend to those of its best
    tiles, by `dense` if that is all of them, and get the means' result too, times the gate.
    """

    def means(x: Tensor) -> Tensor:
        return (tile_sums(x, tiling.sources) / tiling.sizes[:, None]).to(v.dtype)

    with torch.set_grad_enabled(gate is not None and torch.is_grad_enabled()):
        scores = means(q) @ means(k).mT / math.sqrt(q.shape[-1])
    if tiling.kept < len(tiling.sizes):
        order = scores.detach().argsort(dim=-1, descending=True, stable=True)
        fine = KERNELS[tiling.kernel](q, k, v, order[..., : tiling.kept].contiguous(), tiling)
    else:
        fine = dense(q, k, v)
    if gate is None:
        return fine
    coarse = scores.softmax(dim=-1).to(v.dtype) @ means(v)
    return _Gated.apply(fine, gate, coarse, tiling.slots // TILE, tiling.sources)


class _Gated(torch.autograd.Function):
    """`fine + gate * coarse`, which saves `coarse` for each tile, and not for each token."""

    @staticmethod
    def forward(
        ctx: Any, fine: Tensor, gate: Tensor, coarse: Tensor, tile: Tensor, sources: Tensor
    ) -> Tensor:
        ctx.save_for_backward(gate, coarse, tile, sources)
        return fine + gate * coarse.transpose(1, 2).index_select(1, tile)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, coarse, tile, sources = ctx.saved_tensors
        of_gate = grad * coarse.transpose(1, 2).index_select(1, tile)
        return grad, of_gate, tile_sums(grad * gate, sources).to(coarse.dtype), None, None


def reference(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, grid: Grid, kept: int) -> Tensor:
    """Return the same by its formula, with a mask of tokens by tokens."""
    q, k, v, gate = (x.transpose(1, 2) for x in (q, k, v, gate))
    cubes = torch.cartesian_prod(*map(torch.arange, grid)) // EDGE
    tile = cubes.unique(dim=0, return_inverse=True)[1].to(q.device)
    members = F.one_hot(tile).T.to(q)
    mean_q, mean_k, mean_v = (members / members.sum(dim=1, keepdim=True) @ x for x in (q, k, v))
    scores = mean_q @ mean_k.mT / math.sqrt(q.shape[-1])
    is_kept = scores.argsort(dim=-1, descending=True, stable=True).argsort() < kept
    logits = (q @ k.mT / math.sqrt(q.shape[-1])).where(is_kept[:, :, tile][..., tile], -torch.inf)
    coarse = (scores.softmax(dim=-1) @ mean_v)[:, :, tile]
    return (logits.softmax(dim=-1) @ v + gate * coarse).transpose(1, 2)


@cache
def select_kernel(choice: str, compute: Compute, head_dim: int) -> str:
    """Resolve `trainer.sparse_attention` to a kernel that has been tried on this device."""
    names = [choice]
    if choice == "auto":
        names = ["fastvideo"] * bool(find_spec("fastvideo_kernel")) + ["flex"]
        names = [*(names if compute.device.type == "cuda" else ()), "gathered"]
    for name in names:
        if (reason := _fault(name, compute, head_dim)) is None:
            return name
        if name != names[-1]:
            warn(f"the sparse attention of {name} cannot run here, so a slower one does: {reason}")
    fix = "remove model.sparsity" if name == "gathered" else "use auto"
    raise UserError(f"trainer.sparse_attention={name} cannot run here ({reason}): {fix}")


def _fault(kernel: str, compute: Compute, head_dim: int) -> str | None:
    """Return why a kernel cannot be used, or None if it and its gradients match the reference."""
    grid = (3, 6, 9)
    with (
        _disable_current_modes(),  # a plan's tensors are fake
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(compute.device.type, enabled=False),
        warnings.catch_warnings(action="ignore"),
    ):
        tiling = Tiling.of(grid, 0.5, kernel, compute.device)
        values = torch.randn(5, 1, math.prod(grid), 2, head_dim, generator=generator("sparse"))
        tile = tiling.slots.cpu() // TILE
        for x in values[1:3]:  # large scores, at which a wrong scale shows, around means of zero
            means = tile_sums(x, tiling.sources.cpu()) / tiling.sizes.cpu()[:, None]
            x.sub_(means.transpose(1, 2)[:, tile]).mul_(1.5)
        # The tiles' own scores are so far apart that rounding cannot change their order.
        values[1, ..., 0] += 2
        values[2, ..., 0] += 0.2 * (5 * tile % 6)[:, None]

        def results(function: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
            upstream, *inputs = values.to(compute.dtype).to(compute.device, dtype)
            out = function(*(inputs := [x.requires_grad_() for x in inputs]))
            return [out, *torch.autograd.grad(out, inputs, upstream)]

        def ours(*inputs: Tensor) -> Tensor:
            return sparse_attention(*inputs, tiling=tiling, dense=F.scaled_dot_product_attention)

        try:
            found = results(ours, compute.dtype)
        except Exception as error:  # compilers, drivers and missing packages fail in many ways
            return first_line(error)
        wanted = results(lambda q, k, v, g: reference(q, k, v, g, grid, tiling.kept), torch.float32)
        agree = all((a - b).norm() <= 0.03 * b.norm() for a, b in zip(found, wanted, strict=True))
    return None if agree else "its results are wrong"


def sparsity_at(step: int, target: float, ramp: int) -> float:
    """Return a step's sparsity, which rises by 0.03 at a time to `target` at step `ramp`."""
    return target if step >= ramp else _RISE * (step * math.ceil(target / _RISE - 1e-9) // ramp)


@dataclass
class Tiler:
    """A model's sparse attention. `Family.build` sets one as the model's `tiler`."""

    sparsity: float
    head_dim: int
    kernel: str = "gathered"

    def tiling(self, grid: Grid, device: torch.device) -> Tiling:
        """Return what the blocks of one forward pass give to `attention`."""
        return Tiling.of(grid, self.sparsity, self.kernel, device)


def tiler_of(model: nn.Module) -> Tiler | None:
    return vars(model).get("tiler")
