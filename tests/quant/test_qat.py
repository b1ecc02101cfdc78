import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support.fp4 import GOLDEN, flashinfer_values, relative_error
from videodit import UserError
from videodit.extend import Gemm, LinearRecipe
from videodit.quant import NVFP4QAT, prepare, quantize_nvfp4
from videodit.quant.linear import project
from videodit.quant.nvfp4_qat import NVFP4Gemm


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def quantized_linear(inputs, outputs, device="cpu", bias=True, **options):
    layer = nn.Linear(inputs, outputs, bias).to(device)
    prepare(layer, "nvfp4_qat", **options)
    return layer


def fp4_linear(x, layer, dtype=torch.float32):
    """In fp64, each sample on its own."""
    weight = quantize_nvfp4(layer.weight).dequantize().double()
    samples = torch.stack([quantize_nvfp4(sample).dequantize() for sample in x]).double()
    return F.linear(samples, weight, None if layer.bias is None else layer.bias.to(dtype).double())


@pytest.mark.parametrize("kernel", ["auto", "reference"])
def test_against_a_product_of_flashinfers_values(device, kernel):
    layer = quantized_linear(128, 24, device, bias=False, kernel=kernel)
    layer.weight.data.copy_(GOLDEN["heavy.x"])
    (x, x_encode), (weight, weight_encode) = map(flashinfer_values, ["normal", "heavy"])
    expected = x.double() @ weight.double().T / x_encode / weight_encode
    found = layer(GOLDEN["normal.x"][None].float().to(device))
    assert relative_error(found[0].cpu(), expected) < 2e-7


@pytest.mark.parametrize("kernel", ["auto", "reference"])
@pytest.mark.parametrize("shape", [(1, 256, 1536), (2, 70, 64), (5, 3, 64), (2, 3, 5, 32)])
def test_bf16_results_are_rounded_only_once(device, kernel, shape):
    layer, x = (
        quantized_linear(shape[-1], 512, device, kernel=kernel),
        torch.randn(shape).to(device),
    )
    with torch.autocast(device, torch.bfloat16):
        found = layer(x)
    assert found.dtype == torch.bfloat16
    # Rounding twice changes a quarter of them.
    assert (found != fp4_linear(x, layer, torch.bfloat16).bfloat16()).float().mean() < 0.002


@pytest.mark.parametrize("shape", [(4, 80, 64), (4, 64)])
def test_a_result_does_not_depend_on_batch_mates(device, shape):
    layer, x = quantized_linear(64, 32, device), torch.randn(shape, device=device)
    x[1] *= 33
    assert relative_error(layer(x)[0], layer(x[:1])[0]) < 1e-6
    assert relative_error(layer(x), fp4_linear(x, layer)) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_are_those_of_the_dense_layer(device, dtype):
    dense = nn.Linear(64, 48).to(device)
    layer = copy.deepcopy(dense)
    prepare(layer)
    x = torch.randn(2, 9, 64, device=device, requires_grad=True)
    upstream = torch.randn(2, 9, 48, device=device, dtype=dtype)
    with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
        outputs = [module(x) for module in (layer, dense)]
    found = torch.autograd.grad(outputs[0], [x, *layer.parameters()], upstream)
    expected = torch.autograd.grad(outputs[1], [x, *dense.parameters()], upstream)
    torch.testing.assert_close(found, expected)


def test_the_forward_follows_the_weights_through_fused_adamw(device):
    layer, x = quantized_linear(64, 32, device), torch.randn(1, 8, 64, device=device)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0.05, fused=True)
    for _ in range(3):
        y = layer(x)
        assert relative_error(y, fp4_linear(x, layer)) < 1e-6
        y.square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
@pytest.mark.parametrize("background", [1.0, 0.0])
def test_a_non_finite_input_shows_in_its_own_token_only(device, poison, background):
    layer, x = quantized_linear(64, 32, device), background * torch.randn(1, 8, 64, device=device)
    x[0, 3, 5] = 0
    expected = layer(x).detach()
    expected[0, 3], x[0, 3, 5] = torch.nan, poison
    torch.testing.assert_close(layer(x), expected, equal_nan=True)


def test_zeros_give_the_bias(device):
    layer = quantized_linear(64, 32, device)
    assert torch.equal(layer(torch.zeros(1, 4, 64, device=device))[0, 0], layer.bias)


def test_preparing_adds_no_parameter_or_buffer_and_keeps_the_old_ones():
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(inplace=True), nn.Linear(32, 16))
    keys, parameters = list(model.state_dict()), list(model.parameters())
    assert prepare(model, "nvfp4_qat", include=r"^0$").layers == ("0",)
    assert list(model.state_dict()) == keys
    assert not list(model.buffers())
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert type(model[2]) is nn.Linear
    model(torch.randn(4, 32)).sum().backward()
    assert model[0].weight.grad.any()


def test_switched_off_it_is_the_dense_layer_exactly():
    layer, x = nn.Linear(32, 16), torch.randn(1, 4, 32)
    dense = layer(x)
    prepared = prepare(layer)
    with prepared.quantizing(False):
        assert torch.equal(layer(x), dense)
    assert not torch.equal(layer(x), dense)


def test_odd_widths_dtypes_and_shapes_work_as_in_a_plain_linear():
    layer, x = quantized_linear(20, 7), torch.randn(1, 5, 20)
    padded = quantize_nvfp4(F.pad(x, (0, 12))), quantize_nvfp4(F.pad(layer.weight, (0, 12)))
    expected = F.linear(*(p.dequantize() for p in padded), layer.bias)
    torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(layer(x.mT.contiguous().mT), expected)
    assert layer(x[0, 0]).shape == (7,)
    assert layer(x[:0]).shape == (0, 5, 7)
    assert layer.double()(x.double()).dtype == torch.float64
    assert layer.half()(x.half()).dtype == torch.float16
    assert layer.bfloat16()(x.bfloat16()).dtype == torch.bfloat16


def test_a_wrong_input_width_is_an_error_even_where_padding_would_hide_it():
    with pytest.raises(RuntimeError, match="20 features"):
        quantized_linear(20, 7)(torch.randn(1, 5, 24))


def test_layers_with_one_input_quantize_it_once(monkeypatch):
    layers, x = nn.ModuleList(nn.Linear(32, 32) for _ in range(3)), torch.randn(1, 6, 32)
    prepare(layers)
    gemm = NVFP4Gemm
    separately, calls, quantize = [layer(x) for layer in layers], [], gemm.quantize_input
    monkeypatch.setattr(gemm, "quantize_input", lambda *x: calls.append(x) or quantize(*x))
    torch.testing.assert_close(project(x, *layers), separately, rtol=0, atol=0)
    assert len(calls) == 1


def test_the_packed_weight_is_the_one_that_the_forward_uses():
    layer = quantized_linear(32, 16, bias=False)
    used = layer(2688 * torch.eye(32)[None])[0].T / 2688
    torch.testing.assert_close(used, NVFP4QAT().gemm().pack(layer.weight).dequantize())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"include": "attn"}, "matches no linear layer"),
        ({"include": "("}, "not a regular expression"),
        ({"recipe": "nvfp5"}, "use one of nvfp4_qat"),
        ({"start": 5}, "only be set for videodit's trainer"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        prepare(nn.Sequential(nn.Linear(16, 16)), **arguments)


class Halved(Gemm):
    def __call__(self, x, quantized, weight, bias, spread):
        return F.linear(x, weight / 2, bias)


class OwnRecipe(LinearRecipe):
    pack = describe_gemm = lambda self, _: None

    def gemm(self):
        return Halved()


def test_a_recipe_object_of_ones_own_changes_the_included_layers():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), torch.randn(3, 16)
    expected = model[1](F.linear(x, model[0].weight / 2, model[0].bias))
    assert prepare(model, OwnRecipe(), include="0").layers == ("0",)
    assert torch.equal(model(x), expected)


def test_a_recipe_object_keeps_its_settings_but_for_the_options():
    layers, x = nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 16)]), torch.randn(3, 16)
    layers[1].load_state_dict(layers[0].state_dict())
    prepare(layers, NVFP4QAT(weight_only=True, include="1"), include="0")
    prepare(layers, "nvfp4_qat", include="1", weight_only=True)
    assert torch.equal(layers[0](x), layers[1](x))


@pytest.mark.parametrize(
    ("recipe", "message"),
    [(NVFP4QAT(start=0.5), "start can only be set for"), (NVFP4QAT, "an instance of a Recipe")],
)
def test_a_recipe_object_that_cannot_take_effect_is_refused(recipe, message):
    with pytest.raises(UserError, match=message):
        prepare(nn.Linear(16, 16), recipe)


def test_preparing_twice_is_refused():
    with pytest.raises(UserError, match="already quantized"):
        prepare(quantized_linear(16, 16))
