from functools import partial

import pytest
import torch
from torch.nn import functional as F

from tests.support.fp4 import relative_error
from videodit import UserError
from videodit.bench.timing import peak_bytes
from videodit.extend import attention
from videodit.quant import AttentionQAT, fp4_attention, quantize_nvfp4
from videodit.quant.attention import FP4Attention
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


def padding(keys=50):
    """[2, 1, 1, keys]: the first sample is padded at its end, and the second here and there."""
    return torch.stack([torch.arange(keys) < 37, torch.arange(keys) % 3 > 0])[:, None, None]


@pytest.mark.parametrize("kind", ["qkpv", "qk"])
def test_a_key_padding_mask_gives_what_dropping_those_keys_does(kind):
    (q, k, v, grad), mask = operands(20, 50, 32), padding()
    k, v = (x.where(mask.mT, 100 * x) for x in (k, v))  # they would set the scales of V's blocks
    attend = partial(fp4_attention, operands=kind)
    out, dq, dk, dv = results(partial(attend, attn_mask=mask), q, k, v, grad)
    for n, keep in enumerate(mask[:, 0, 0]):
        one = slice(n, n + 1)
        expected = results(attend, q[one], k[one][:, :, keep], v[one][:, :, keep], grad[one])
        found = out[one], dq[one], dk[one][:, :, keep], dv[one][:, :, keep]
        assert max(map(relative_error, found, expected)) < 1e-5
        assert not dk[n][:, ~keep].any() and not dv[n][:, ~keep].any()


def test_masked_attention_is_as_close_to_masked_sdpa_as_unmasked_is_to_plain_sdpa():
    (q, k, v, _), mask = operands(20, 50, 32), padding()
    errors = [
        relative_error(
            fp4_attention(q, k, v, attn_mask=m), F.scaled_dot_product_attention(q, k, v, m)
        )
        for m in (mask, None)
    ]
    assert errors[0] < 1.2 * errors[1]


def test_a_sample_with_no_key_gets_zeros_as_in_sdpa():
    mask = padding() & torch.tensor([True, False]).view(2, 1, 1, 1)
    for found in results(partial(fp4_attention, attn_mask=mask), *operands(20, 50, 32)):
        assert found[0].any() and not found[1].any()


def test_masked_attention_compiles_to_one_graph():
    inputs, attend = operands(20, 50, 32), partial(fp4_attention, attn_mask=padding())
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results(compiled, *inputs), results(attend, *inputs))


@pytest.mark.parametrize("mask", [torch.ones(2, 1, 8, 8).bool(), torch.zeros(2, 1, 1, 8)])
def test_any_other_mask_is_refused_even_while_a_run_still_trains_dense(mask):
    core = FP4Attention()
    core.enabled = False
    q, k, v, _ = (x.transpose(1, 2) for x in operands(8, 8, 16))
    with pytest.raises(UserError, match=r"give it as bool \[2, 1, 1, 8\], or use precision="):
        attention(q, k, v, mask, core=core)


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
@pytest.mark.parametrize("masked", [False, True])
def test_the_triton_kernel_against_the_tiled_one(shape, masked):
    inputs = [x.cuda().bfloat16() for x in operands(*shape)]
    attend = partial(fp4_attention, attn_mask=padding(shape[1]).cuda() if masked else None)
    found, expected = (results(partial(attend, kernel=k), *inputs) for k in ("triton", "reference"))
    assert max(map(relative_error, found, expected)) < kernels.TOLERANCE
