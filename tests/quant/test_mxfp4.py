import pytest
import torch
from torch.nn import functional as F
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

from tests.support.fp4 import CASES, GOLDEN, relative_error
from tests.support.linears import bf16_randn, linear, products
from videodit.quant import MXFP4
from videodit.quant.mxfp4 import quantize_mxfp4, round_to_mxfp4
from videodit.quant.nvfp4 import unpack_codes

PAIR = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
HADAMARD = PAIR.kron(PAIR).kron(PAIR).kron(PAIR) / 4


def torchaos(x):
    x, fp4 = F.pad(x, (0, -x.shape[-1] % 32)).contiguous(), torch.float4_e2m1fn_x2
    scales, codes = to_mx(x, fp4, 32, ScaleCalculationMode.EVEN)
    return to_dtype(codes, scales, fp4, 32, torch.float32).double()


def tiled(weight):
    """Each 32x32 tile under the scale that torchao gives a block with the tile's largest value."""
    tiles = weight.unflatten(0, (-1, 32)).unflatten(2, (-1, 32))
    largest = tiles.abs().amax(dim=(1, 3), keepdim=True).expand_as(tiles)
    pairs = torch.stack([tiles, largest], dim=-1).reshape(len(weight), -1)
    return torchaos(pairs)[:, ::2]


@pytest.mark.parametrize("rule", ["floor", "even", "rceil"])
@pytest.mark.parametrize("case", CASES)
def test_against_the_golden_vectors(case, rule):
    x = GOLDEN[f"{case}.x"].float()
    found = quantize_mxfp4(x, rule)
    assert torch.equal(found.scales, GOLDEN[f"{case}.mx_{rule}.scales"])
    assert torch.equal(unpack_codes(found.codes), unpack_codes(GOLDEN[f"{case}.mx_{rule}.codes"]))
    assert torch.equal(found.dequantize(), round_to_mxfp4(x, rule))


@pytest.mark.parametrize("tokens", [64, 363, 32760])
def test_all_three_products_against_torchaos_quantizer(tokens):
    layer, _ = linear("mxfp4")
    x, grad, weight = bf16_randn(1, tokens, 64), bf16_randn(1, tokens, 96), layer.weight.detach()

    def along_tokens(t):
        padded = F.pad(t[0].T, (0, -tokens % 16))
        return torchaos((padded.unflatten(1, (-1, 16)) @ HADAMARD).flatten(1))

    expected = [
        torchaos(x) @ tiled(weight).T,
        torchaos(grad) @ tiled(weight),
        along_tokens(grad) @ along_tokens(x).T,
    ]
    dense = [x @ weight.T, grad @ weight, grad[0].T @ x[0]]
    for found, exact, plain in zip(products(layer, x, grad), expected, dense, strict=True):
        assert relative_error(found, exact) < 1e-6
        assert 0.1 < relative_error(found, plain) < 0.25
    assert torch.equal(MXFP4().gemm().pack(weight).dequantize().double(), tiled(weight))


def test_widths_that_are_not_whole_blocks_and_batches_change_nothing():
    layer, _ = linear("mxfp4", 50, 21)
    x, grad = bf16_randn(2, 37, 50), bf16_randn(2, 37, 21)
    alone = [products(layer, x[n : n + 1], grad[n : n + 1]) for n in (0, 1)]
    y, x_grad, weight_grad = products(layer, x, grad)
    torch.testing.assert_close([y[1:], x_grad[1:]], list(alone[1][:2]))
    torch.testing.assert_close(weight_grad, alone[0][2] + alone[1][2])


def test_stochastic_rounding_is_unbiased_and_touches_only_the_gradient():
    x = torch.linspace(-5.9, 5.9, 32).repeat(4000, 1)
    assert (round_to_mxfp4(x, "even", stochastic=True).mean(dim=0) - x[0]).abs().max() < 0.06
    layer, _ = linear("mxfp4", stochastic_rounding=True)
    inputs = bf16_randn(1, 32, 64), bf16_randn(1, 32, 96)
    pairs = zip(products(layer, *inputs), products(layer, *inputs), strict=True)
    assert [torch.equal(*pair) for pair in pairs] == [True, False, False]


def test_the_fp8_backward_has_every_operand_in_e5m2():
    def e5m2(t):
        scale = t.abs().max() / 57344
        return (t / scale).to(torch.float8_e5m2).double() * scale

    layer, _ = linear("mxfp4", backward="fp8")
    x, grad = bf16_randn(40, 64), bf16_randn(40, 96)
    _, x_grad, weight_grad = products(layer, x, grad)
    assert relative_error(x_grad, e5m2(grad) @ e5m2(layer.weight.detach())) < 1e-6
    assert relative_error(weight_grad, e5m2(grad).T @ e5m2(x)) < 1e-6


@pytest.mark.parametrize("recipe", ["mxfp4", "fp8", "int8_qat", "nvfp4_qat"])
def test_each_gradient_has_its_own_tensors_dtype_and_bad_values_show(recipe):
    layer, _ = linear(recipe)
    x = torch.randn(2, 9, 64, dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x).relu_()
        assert torch.equal(layer(0 * x)[0, 0], layer.bias.bfloat16())
        assert not layer(x.index_fill(1, torch.tensor(3), torch.inf))[:, 3].isfinite().any()
    y.sum().backward()
    dtypes = [t.dtype for t in (y, x.grad, layer.weight.grad, layer.bias.grad)]
    assert dtypes == [torch.bfloat16, torch.bfloat16, torch.float32, torch.float32]
