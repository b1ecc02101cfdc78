"""Layers that share an input run as one group, on a kernel for which that saves launches."""

import copy

import pytest
import torch
from torch import nn

from tests.support.fp4 import relative_error
from videodit import quant
from videodit.lora.layer import adapt
from videodit.models.blocks.activation_checkpointing import MATMUL, SavedActivations
from videodit.models.blocks.wrap import BlockWrapper
from videodit.quant import kernels
from videodit.quant.kernels import select_kernel, traceable
from videodit.quant.linear import Spread, project
from videodit.quant.weight_scales import WeightScales


class Projections(nn.ModuleList):
    def __init__(self, widths=(48, 48, 48), bias=True, **options):
        super().__init__(nn.Linear(32, width, bias) for width in widths)
        quant.prepare(self, "nvfp4_qat", **options)

    def forward(self, x):
        return torch.cat([y.sin() for y in project(x, *self)], dim=-1)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param, 0 if request.param == "cuda" else None)


@pytest.fixture
def compare(device, monkeypatch):
    """Checks a model in groups against its layers one by one, and returns the groups' sizes."""
    kernel, sizes = select_kernel(device, "emulated"), []
    for module in (kernels, traceable):
        monkeypatch.setattr(module, "select_kernel", lambda *_: kernel)
    group = kernel.group
    monkeypatch.setattr(kernel, "group", lambda *a: sizes.append(len(a[1])) or group(*a))

    def results(model, x, runs_groups):
        monkeypatch.setattr(kernel, "runs_groups", runs_groups)
        y = model(x)
        wanted = [t for t in (x, *model.parameters()) if t.requires_grad]
        return [y, *torch.autograd.grad(y.square().sum(), wanted)]

    def run(model, wrapper=None, x_learns=True):
        x = torch.randn(2, 3, 7, 32, device=device, requires_grad=x_learns)
        expected = results(copy.deepcopy(model.to(device)), x, False)
        (wrapper or BlockWrapper()).apply(model, device)
        found = results(model, x, True)
        assert max(relative_error(*pair) for pair in zip(found, expected, strict=True)) < 1e-5
        return sizes

    return run


@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize("bias", [False, True])
def test_a_group_has_the_outputs_and_gradients_of_its_layers(compare, layers, bias):
    assert compare(Projections([48] * layers, bias), x_learns=bias) == [layers]


def test_so_has_one_with_a_lora_and_frozen_layers(compare):
    model = Projections().requires_grad_(False)
    for layer in model:
        adapt(layer, rank=4, scale=0.5)
        for factor in layer.lora.parameters():
            nn.init.normal_(factor, std=0.1).requires_grad_(layer is not model[0])
    assert compare(model) == [3]


@pytest.mark.parametrize(("sharing", "sizes"), [(3, [3]), (2, [])])
def test_so_has_one_whose_weights_all_share_a_global_scale(compare, sharing, sizes):
    model = Projections()
    model[1].weight.data *= 7
    for layer in (fused := list(model)[:sharing]):
        layer.gemm.fused_with = [other for other in fused if other is not layer]
    assert compare(model) == sizes


@pytest.mark.parametrize(("saved", "sizes"), [((), [3, 3]), ((MATMUL,), [3])])
def test_checkpointing_repeats_a_group_unless_products_are_kept(compare, saved, sizes):
    assert compare(Projections(), BlockWrapper(SavedActivations(saved))) == sizes


@pytest.mark.ci
def test_a_group_compiles(compare, monkeypatch):
    monkeypatch.setattr("videodit.models.blocks.wrap.BACKEND", "aot_eager")
    torch.compiler.reset()
    assert compare(Projections(), BlockWrapper(compile=True)) == [3]
    torch.compiler.reset()


@pytest.mark.parametrize(
    "options",
    [
        {"widths": (48, 48, 16)},
        {"widths": (48,) * 4},
        {"weight_only": True},
        {"backward": "dequantized"},
        {"activation_scale": "unit"},
        {"activation_scale": "static"},
    ],
    ids=str,
)
def test_other_settings_run_layer_by_layer(compare, options):
    assert compare(Projections(**options)) == []


@pytest.mark.parametrize("reason", ["hook", "split", "calibrated"])
def test_one_layer_that_needs_more_keeps_all_apart(compare, reason):
    model = Projections()
    if reason == "hook":
        model[2].register_forward_hook(lambda layer, inputs, y: 2 * y)
    elif reason == "split":
        model[2].spread = Spread(outputs=lambda amax: 3 * amax)
    else:
        model[2].gemm.weight_scales = WeightScales.of(quant.quantize_nvfp4(0.7 * model[2].weight))
    assert compare(model) == []
