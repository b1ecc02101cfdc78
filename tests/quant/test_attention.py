from functools import partial

import pytest
import torch
from torch.nn import functional as F

from tests.support.fp4 import relative_error
from videodit import UserError
from videodit.bench.memory import peak_bytes
from videodit.quant import AttentionQAT, fp4_attention, quantize_nvfp4
from videodit.quant.kernels import attention as kernels


def fp4(x, amax):
    """Along the last axis, through the packer: one more block sets the global scale."""
    padded = F.pad(F.pad(x.detach().float(), (0, -x.shape[-1] % 16)), (0, 16), value=amax)
    return quantize_nvfp4(padded).dequantize()[..., : x.shape[-1]]


def through(x, rounded):
    return rounded + (x - x.detach())


def formula(q, k, v, blocked_along_tokens=True):
    """With all the scores at once, and autograd's own gradients."""
    q, k = (through(x, fp4(x, 2688)) for x in (q, k))
    v = through(v, fp4(v.mT, 2688).mT if blocked_along_tokens else fp4(v, 2688))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    u = (scores - scores.amax(dim=-1, keepdim=True)).exp()
    return through(scores.softmax(dim=-1), fp4(u, 1) / u.detach().sum(dim=-1, keepdim=True)) @ v


def results(attend, q, k, v, grad):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*inputs)
    return out.detach(), *torch.autograd.grad(out, inputs, grad)


def operands(queries, keys, width, spread=1.0, batch=(2, 3)):
    q, grad = torch.randn(2, *batch, queries, width)
    return spread * q, *torch.randn(2, *batch, keys, width), grad


@pytest.mark.parametrize("tile", [2**20, 500])
@pytest.mark.parametrize("shape", [(64, 64, 32), (37, 101, 48), (1, 5, 24)])
def test_against_the_formula_whatever_the_tiles(monkeypatch, tile, shape):
    monkeypatch.setitem(kernels.TILE_SCORES, "cpu", tile)
    inputs = operands(*shape, spread=2.0)
    for found, expected in zip(
        results(fp4_attention, *inputs), results(formula, *inputs), strict=True
    ):
        assert relative_error(found, expected) < 1e-5


def test_v_is_blocked_along_the_tokens():
    q, k, v, _ = operands(64, 64, 32)
    assert relative_error(fp4_attention(q, k, v), formula(q, k, v, False)) > 0.05


@pytest.mark.parametrize("spread", [1.0, 3.0])
def test_small_probabilities_still_reach_the_gradient_of_v_at_4096_keys(spread):
    """Against dense attention on the same rounded Q and K, so that only P's rounding counts."""
    q, k, v, grad = operands(512, 4096, 64, spread, batch=(1, 1))
    dense = results(F.scaled_dot_product_attention, fp4(q, 2688), fp4(k, 2688), v, grad)
    assert relative_error(results(fp4_attention, q, k, v, grad)[3], dense[3]) <= 0.10


def test_the_qk_variant_leaves_p_and_v_dense():
    q, k, v, grad = operands(37, 50, 32)
    expected = results(F.scaled_dot_product_attention, fp4(q, 2688), fp4(k, 2688), v, grad)
    torch.testing.assert_close(
        results(partial(fp4_attention, operands="qk"), q, k, v, grad), expected
    )


def test_memory_is_linear_in_the_length(monkeypatch):
    monkeypatch.setitem(kernels.TILE_SCORES, "cpu", 2**16)
    short, long = (
        peak_bytes(
            partial(results, fp4_attention, *operands(n, n, 32, batch=(1, 1))), torch.device("cpu")
        )
        for n in (512, 2048)
    )
    assert long < 4 * short
    assert long < 2048 * 2048


def test_shapes_that_a_kernel_would_misread_are_refused():
    q, k, v, _ = operands(8, 8, 16)
    with pytest.raises(UserError, match="shared heads expanded"):
        fp4_attention(q, k[:, :1], v[:, :1])
    with pytest.raises(UserError, match="auto, triton, reference"):
        fp4_attention(q, k, v, kernel="trition")


def test_the_triton_kernel_is_refused_where_it_cannot_run():
    with pytest.raises(UserError, match="needs a CUDA GPU"):
        AttentionQAT(attention_kernel="triton").describe(torch.device("cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(363, 363, 48), (1000, 4096, 128)])
def test_the_triton_kernel_against_the_tiled_one(shape):
    inputs = [x.cuda().bfloat16() for x in operands(*shape)]
    found, expected = (
        results(partial(fp4_attention, kernel=k), *inputs) for k in ("triton", "reference")
    )
    assert max(map(relative_error, found, expected)) < kernels.TOLERANCE
