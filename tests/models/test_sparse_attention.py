"""VSA and its kernels, against the masked formula."""

import math
import sys
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import flex_attention

from tests.support.fp4 import relative_error
from videodit import UserError
from videodit.core.device import Compute
from videodit.models.attention import attention
from videodit.models.sparse import kernels, vsa
from videodit.models.sparse.tiles import Tiling

CPU = torch.device("cpu")


def results(function, grid, dtype=torch.float64, device=CPU, width=16):
    source = torch.Generator().manual_seed(0)
    values = torch.randn(5, 2, math.prod(grid), 3, width, generator=source).bfloat16()
    upstream, *inputs = values.to(device, dtype)
    out = function(*(inputs := [x.requires_grad_() for x in inputs]))
    return [out, *torch.autograd.grad(out, inputs, upstream)]


def assert_matches_the_formula(grid, sparsity, kernel, tolerance=1e-10, **options):
    tiling = Tiling.of(grid, sparsity, kernel, CPU)
    found = results(lambda q, k, v, g: attention(q, k, v, tiling=tiling, gate=g), grid, **options)
    wanted = results(lambda *inputs: vsa.reference(*inputs, grid, tiling.kept), grid)
    for ours, theirs in zip(found, wanted, strict=True):
        torch.testing.assert_close(ours.double(), theirs, atol=tolerance, rtol=tolerance)


def test_tiles_are_cubes_in_raster_order_with_their_tokens_first():
    grid = (5, 6, 9)
    tiling, numbers = Tiling.of(grid, 0.5, "", CPU), torch.arange(270).view(grid)
    corners = product(*(range(0, size, 4) for size in grid))
    cubes = [numbers[t : t + 4, h : h + 4, w : w + 4].flatten().tolist() for t, h, w in corners]
    assert tiling.sources.view(-1, 64).tolist() == [c + [270] * (64 - len(c)) for c in cubes]
    assert tiling.sizes.tolist() == list(map(len, cubes))
    assert tiling.sources[tiling.slots].tolist() == list(range(270))


@pytest.mark.parametrize(("sparsity", "kept"), [(0, 624), (0.8, 125), (0.9, 63), (0.9999, 1)])
def test_the_usual_clip_has_624_tiles(sparsity, kept):
    tiling = Tiling.of((21, 30, 52), sparsity, "", CPU)
    assert (len(tiling.sizes), int((tiling.sizes < 64).sum()), tiling.kept) == (624, 169, kept)


@pytest.mark.parametrize("limit", [1, 2**30], ids=["a tile at a time", "all heads at once"])
@pytest.mark.parametrize(
    ("grid", "sparsity"), [((4, 8, 8), 0.7), ((5, 6, 9), 0.6), ((5, 6, 5), 0), ((1, 9, 7), 0.9)]
)
def test_gathered_tiles_and_their_gradients_match_the_formula(grid, sparsity, limit, monkeypatch):
    monkeypatch.setitem(kernels._GATHERED_BYTES, "cpu", limit)
    assert_matches_the_formula(grid, sparsity, "gathered")


def test_without_a_gate_it_is_the_fine_branch_alone():
    tiling = Tiling.of((5, 6, 9), 0.6, "gathered", CPU)
    q, k, v = torch.randn(3, 1, 270, 2, 16, dtype=torch.float64)
    wanted = vsa.reference(q, k, v, torch.zeros_like(q), (5, 6, 9), tiling.kept)
    torch.testing.assert_close(attention(q, k, v, tiling=tiling), wanted)


def test_large_scores_lose_little_in_bf16():
    tiling, source = Tiling.of((4, 8, 8), 0.5, "", CPU), torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 1, 256, 2, 128, generator=source).bfloat16()
    chosen = torch.rand(1, 2, 4, 4, generator=source).argsort()[..., :2].contiguous()
    exact = kernels.gathered(8 * q.float(), k.float(), v.float(), chosen, tiling)
    assert relative_error(kernels.gathered(8 * q, k, v, chosen, tiling), exact) < 0.02


@pytest.mark.ci
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_has_the_formulas_gradients_even_uncompiled(monkeypatch):
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setitem(kernels.KERNELS, "flex", kernels.uncompiled_flex)
    assert_matches_the_formula((5, 6, 9), 0.6, "flex", 1e-4, dtype=torch.float32)


@pytest.mark.long
@torch.no_grad()
def test_compiled_flex_follows_its_lists_of_tiles(monkeypatch):
    # The CPU's template cannot take a mask's tensors from inside the graph, so they stay outside.
    alone = torch.compile(flex_attention.flex_attention, fullgraph=True)
    monkeypatch.setattr(flex_attention, "flex_attention", alone)
    monkeypatch.setitem(kernels.KERNELS, "flex", kernels.uncompiled_flex)
    tiling = Tiling.of((5, 6, 9), 0.6, "flex", CPU)
    q, k, v, gate = torch.randn(4, 1, 270, 2, 16)
    wanted = vsa.reference(q, k, v, gate, (5, 6, 9), tiling.kept)
    assert relative_error(attention(q, k, v, tiling=tiling, gate=gate), wanted) < 1e-5


def like_fastvideos(q, k, v, indices, counts, sizes):
    """What `block_sparse_attn_from_indices` documents: lists of tiles, with real tokens first."""
    assert indices.dtype == counts.dtype == torch.int32 and indices.shape[-1] == len(sizes)
    is_listed = torch.arange(len(sizes)) < counts[..., None]
    allowed = (F.one_hot(indices.long(), len(sizes)) * is_listed[..., None]).any(dim=-2)
    mask = allowed.repeat_interleave(64, 2).repeat_interleave(64, 3)
    mask = mask & (torch.arange(64) < sizes[:, None]).flatten()
    return F.scaled_dot_product_attention(q, k, v, mask), None


@pytest.fixture
def fastvideo(monkeypatch):
    package = SimpleNamespace(block_sparse_attn_from_indices=like_fastvideos)
    monkeypatch.setitem(sys.modules, "fastvideo_kernel", package)
    vsa.select_kernel.cache_clear()
    yield package
    vsa.select_kernel.cache_clear()


def test_fastvideos_kernel_gets_its_tiles_and_lists(fastvideo):
    assert_matches_the_formula((5, 6, 9), 0.6, "fastvideo")
    assert vsa.select_kernel("fastvideo", Compute(CPU, torch.bfloat16), 64) == "fastvideo"


@pytest.mark.parametrize(
    "wrong",
    [
        lambda q, k, v, *_: (F.scaled_dot_product_attention(q, k, v), None),
        lambda q, k, v, i, n, sizes: like_fastvideos(q, k, v, i, n, 0 * sizes + 64),
        lambda q, k, *rest: like_fastvideos(q, k + 0.2 * (k - k.detach()), *rest),
    ],
    ids=["dense", "attends to padding", "a wrong gradient"],
)
def test_a_wrong_kernel_is_refused(fastvideo, wrong):
    fastvideo.block_sparse_attn_from_indices = wrong
    with pytest.raises(UserError, match="results are wrong"):
        vsa.select_kernel("fastvideo", Compute(CPU, torch.float32), 16)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["flex", "gathered"])
def test_a_kernel_passes_its_trial_on_a_gpu(kernel):
    assert vsa.select_kernel(kernel, Compute.resolve("cuda", "bf16"), 128) == kernel


def test_the_ramp_is_fastwans_and_ends_at_its_target():
    for step in range(0, 2000, 7):
        assert vsa.sparsity_at(step, 0.9, 1500) == pytest.approx(0.03 * min(step // 50, 30))
    assert [vsa.sparsity_at(step, 0.8, 1350) for step in (1349, 1350)] == pytest.approx([0.78, 0.8])
