"""Paired rounding in one layer, against unpaired layers that are given the sums by hand."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support.fp4 import relative_error
from tests.support.linears import bf16_randn, linear, products
from videodit import UserError, quant
from videodit.extend import Gemm, LinearRecipe, project, straight_through
from videodit.lora.layer import adapt, pack, swap_for_base
from videodit.quant.kernels import select_kernel
from videodit.quant.kernels.reference import Kernel
from videodit.quant.packed import packed_for, swap_for_packed

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
RECIPES = ["nvfp4_qat", "fp8", "int8_qat", "mxfp4"]


def passes(apart=0.02, width=64, device="cpu"):
    """Two samples' positive passes, and then their negative ones."""
    x = torch.randn(2, 70, width, device=device)
    return torch.cat([x + apart * torch.randn_like(x), x])


def by_hand(layer, x, for_difference=None):
    positive, negative = x.chunk(2)
    mean = layer((positive + negative) / 2)
    half = (for_difference or layer)((positive - negative) / 2) - layer.bias
    return torch.cat([mean + half, mean - half])


def in_a_pair(layer, x):
    with quant.paired(layer):
        return layer(x)


@DEVICES
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_layer_multiplies_the_mean_and_the_difference_and_guidance_gains(recipe, device):
    (layer, _), x = linear(recipe, device=device), passes(device=device)
    found, apart = in_a_pair(layer, x), layer(x)
    assert relative_error(found, by_hand(layer, x)) < 1e-2 * relative_error(found, apart) + 1e-6
    exact = F.linear(x, layer.gemm.rounded_weight(layer.weight.detach()), layer.bias)
    paired, unpaired = (torch.lerp(*(y - exact).chunk(2)[::-1], 5).norm() for y in (found, apart))
    assert paired < 0.4 * unpaired


@pytest.mark.parametrize("kind", ["packed nvfp4_qat", "packed int8_qat", "lora", "base"])
def test_so_do_packed_and_adapted_layers(kind):
    layer, _ = linear(kind.partition(" ")[2] or "nvfp4_qat")
    if kind == "lora":
        adapt(layer, rank=4, scale=0.5)
        for factor in layer.lora.parameters():
            nn.init.normal_(factor, std=0.1)
    elif kind == "base":
        parts = pack(layer.weight, "int8")
        swap_for_base(layer, "int8")
        layer.hold(parts)
    else:
        packed = packed_for(layer.gemm, layer.weight)
        swap_for_packed(layer)
        layer.hold(vars(packed).values())
    x = passes()
    assert relative_error(in_a_pair(layer, x), by_hand(layer, x)) < 1e-6
    assert relative_error(layer(x), by_hand(layer, x)) > 1e-3


@DEVICES
@pytest.mark.parametrize("scale", ["unit", "static"])
def test_a_tiny_difference_gets_its_own_scale_and_the_mean_keeps_the_fixed_one(scale, device):
    layer, prepared = linear("nvfp4_qat", device=device, activation_scale=scale)
    dynamic, _ = linear("nvfp4_qat", device=device)
    dynamic.load_state_dict(layer.state_dict())
    x = passes(apart=1e-3, device=device)
    if scale == "static":
        with quant.paired(layer), prepared.calibrating():
            layer(torch.cat([1000 * x[:2], 0 * x[2:]]))
        assert layer.gemm.static.amax == (1000 * x[:2]).abs().max().bfloat16()  # of no mean
    assert torch.equal(*by_hand(layer, x).chunk(2))  # under the fixed scale, guidance is lost
    found, expected = in_a_pair(layer, x), by_hand(layer, x, dynamic)
    assert relative_error(found, expected) < 1e-3
    assert relative_error(torch.sub(*found.chunk(2)), torch.sub(*expected.chunk(2))) < 0.03


def test_a_users_fixed_step_does_not_flush_the_difference():
    class Quarters(Gemm):
        def __call__(self, x, quantized, weight, bias, spread):
            y = F.linear((4 * x.detach()).round() / 4, weight, bias).detach()
            return straight_through(y, x, weight, bias)

    class Recipe(LinearRecipe):
        label = "quarters"

        def gemm(self):
            return Quarters()

        def describe_gemm(self, device):
            return "quarters"

    (layer, _), x = linear(Recipe()), passes(apart=1e-3)
    found, exact = in_a_pair(layer, x), F.linear(x, layer.weight, layer.bias)
    assert relative_error(found, exact) < 0.1
    assert relative_error(torch.sub(*found.chunk(2)), torch.sub(*exact.chunk(2))) < 0.2


@pytest.mark.parametrize(
    ("recipe", "options", "tolerance"),
    [
        ("nvfp4_qat", {}, 1e-5),
        ("int8_qat", {}, 1e-5),
        ("nvfp4_qat", {"backward": "dequantized"}, 0.15),
        ("fp8", {}, 0.1),
    ],
)
def test_gradients_pass_straight_through(recipe, options, tolerance):
    (layer, _), x, grad = linear(recipe, **options), passes(apart=1), bf16_randn(4, 70, 96)
    with quant.paired(layer):
        _, for_x, for_weight = products(layer, x, grad)
        layer(x).backward(grad)
    assert relative_error(for_x, grad @ layer.weight) < tolerance
    assert relative_error(for_weight, grad.flatten(0, 1).T @ x.flatten(0, 1)) < tolerance
    assert relative_error(layer.bias.grad, grad.sum((0, 1))) < 1e-5


@DEVICES
@pytest.mark.parametrize("recipe", ["nvfp4_qat", "int8_qat"])
def test_layers_that_share_an_input_pair_as_each_would_alone(recipe, device, monkeypatch):
    layers = nn.ModuleList(nn.Linear(64, 48) for _ in range(3)).to(device)
    quant.prepare(layers, recipe)
    x = passes(device=device)
    expected = [by_hand(layer, x) for layer in layers]
    for runs_groups in (False, True):
        monkeypatch.setattr(select_kernel(x.device, "auto"), "runs_groups", runs_groups)
        with quant.paired(layers):
            assert max(map(relative_error, project(x, *layers), expected)) < 1e-3


@DEVICES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fused_kernel_equals_the_reference(dtype, device):
    x, weight = passes(width=272, device=device).to(dtype), torch.randn(1, 40, 272, device=device)
    x[2], x[1, 3, 5], x[3, 9, 0] = x[0], torch.inf, torch.nan
    bias, results = torch.randn(40, device=device), []
    for kernel in (select_kernel(x.device, "fused"), Kernel()):
        exact, amax = kernel.operand_dtype(dtype), kernel.amax(x, paired=True)
        found, given = (kernel.operand(x, exact, own, paired=True) for own in (None, 2 * amax))
        y = kernel.matmul(found, kernel.operand(weight, exact), bias, dtype, paired=True)
        results.append([t.float() for t in (y, amax, *found, *given, *kernel.pack(x, None, True))])
    (y, *fused), (expected, *reference) = results
    torch.testing.assert_close(fused, reference, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(y.isnan(), expected.isnan()) and torch.equal(y[0], y[2])
    limit = 1e-6 if dtype == torch.float32 else 5e-3
    assert relative_error(y.nan_to_num(), expected.nan_to_num()) < limit


def test_the_difference_is_formed_before_an_input_is_rounded_to_bf16():
    (layer, _), x = linear("nvfp4_qat"), passes(apart=1e-3)  # which is under bf16's spacing
    with torch.no_grad():
        found = torch.sub(*in_a_pair(layer, x).chunk(2))
    assert relative_error(found, F.linear(torch.sub(*x.chunk(2)), layer.weight)) < 0.2


@pytest.mark.ci
def test_it_compiles_to_one_graph_and_leaves_the_unpaired_one_valid():
    (layer, _), x = linear("nvfp4_qat"), passes()
    expected = layer(x), in_a_pair(layer, x)
    torch.compiler.reset()
    model = nn.Sequential(layer)
    layer.compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close((model(x), in_a_pair(model, x)), expected)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(model(x), expected[0])
    torch.compiler.reset()


def test_weight_only_and_dense_layers_do_not_pair_and_a_model_of_only_those_is_refused():
    model = nn.ModuleList(linear("nvfp4_qat", weight_only=only)[0] for only in (False, True))
    x, dense = passes(), copy.deepcopy(model[0])
    dense.gemm.enabled = False
    model.append(dense)
    expected = [layer(x) for layer in model]
    with quant.paired(model):
        same = [torch.equal(layer(x), y) for layer, y in zip(model, expected, strict=True)]
    assert same == [False, True, True] and torch.equal(model[0](x), expected[0])
    for unrounded in (model[1:], nn.Linear(2, 2)):
        with pytest.raises(UserError, match="nothing to pair"), quant.paired(unrounded):
            pass


def test_an_odd_batch_is_refused_but_an_inner_layer_may_see_one():
    (layer, _), x = linear("nvfp4_qat"), passes()[:3]
    with pytest.raises(UserError, match=r"has 3 samples: join .* with torch\.cat"):
        in_a_pair(layer, x)
    expected = layer(x)
    with quant.paired(nn.Sequential(layer)):
        assert torch.equal(layer(x), expected)
