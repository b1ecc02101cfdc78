import pytest
import torch
from torch import nn

import videodit
from tests.support.fp4 import GOLDEN, code_times_scale, relative_error
from tests.support.linears import bf16_randn, linear, products
from videodit import UserError
from videodit.assembly import meta_model
from videodit.quant import prepare, quantize_nvfp4
from videodit.quant.diagnostics import statistics, watching
from videodit.quant.fp8_gemm import FP8Gemm


def fp4(x):
    return quantize_nvfp4(x).dequantize()


@pytest.mark.parametrize("case", ["normal", "wide"])
def test_a_unit_scale_against_flashinfers_reference(case):
    layer, _ = linear("nvfp4_qat", 128, activation_scale="unit")
    values = code_times_scale(*(GOLDEN[f"{case}.flashinfer_unit.{p}"] for p in ("codes", "scales")))
    found = layer(GOLDEN[f"{case}.x"][None].float())[0]
    assert relative_error(found, values @ fp4(layer.weight).T + layer.bias) < 1e-6


def test_a_static_scale_is_the_largest_amax_of_its_calibration_and_is_saved():
    layer, prepared = linear("nvfp4_qat", activation_scale="static")
    x = bf16_randn(1, 9, 64)
    dynamic, outlier = layer(x), torch.full((1, 1, 64), 9.0)
    with prepared.calibrating():
        layer(outlier)
        assert torch.equal(layer(x), dynamic)
    expected = fp4(torch.cat([x, outlier], dim=1))[:, :9] @ fp4(layer.weight).T + layer.bias
    assert relative_error(layer(x), expected) < 1e-6 < relative_error(dynamic, expected)
    assert torch.equal(layer(100 * outlier), layer(outlier))

    twin, restored = linear("nvfp4_qat", activation_scale="static")
    twin.load_state_dict(layer.state_dict())
    restored.load_state_dict(prepared.state_dict())
    assert torch.equal(twin(x), layer(x))
    with pytest.raises(UserError, match="has no use for the saved input_amax"):
        linear("nvfp4_qat")[1].load_state_dict(prepared.state_dict())


@pytest.mark.parametrize("weight_only", [False, True])
@pytest.mark.parametrize("backward", ["unquantized", "dequantized"])
def test_the_products_take_the_operands_that_were_asked_for(weight_only, backward):
    layer, _ = linear("nvfp4_qat", 40, weight_only=weight_only, backward=backward)
    x, grad, weight = bf16_randn(1, 9, 40), bf16_randn(1, 9, 96), layer.weight.detach()
    rounded_x, rounded = (fp4(nn.functional.pad(t, (0, 8)))[..., :40] for t in (x, weight))
    rounded_x = x if weight_only else rounded_x
    seen_x, seen = (rounded_x, rounded) if backward == "dequantized" else (x, weight)
    expected = (rounded_x @ rounded.T, grad @ seen, grad[0].T @ seen_x[0])
    torch.testing.assert_close(products(layer, x, grad), expected)


def chosen(*overrides):
    config = videodit.compose(["precision=nvfp4_qat", "model.layers=4", *overrides])
    return meta_model(config.model, config.precision, "transformer")[1]


@pytest.mark.parametrize(
    ("overrides", "count"),
    [
        ("precision.layers=all", 40),
        ("precision.layers=video", 32),
        ("precision.layers=attention", 32),
        ("precision.layers=self_attention", 16),
        ("precision.layers=ffn precision.exclude=blocks\\.[01]\\.ffn\\.net\\.2", 6),
        ("precision.include=proj_out|to_q precision.first_blocks=1", 7),
        ("precision=attn_qat", 4),
        ("precision=nvfp4_attn_qat precision.layers=ffn", 12),
    ],
)
def test_sets_and_patterns_choose_the_layers(overrides, count):
    assert len(chosen(*overrides.split())) == count


def test_the_first_and_last_blocks_stay_dense_or_in_fp8():
    edges = ["precision.first_blocks=1", "precision.last_blocks=2"]
    assert {name.split(".")[1] for name in chosen(*edges)} == {"1"}
    gemms = chosen(*edges, "precision.edge_precision=fp8").gemms
    assert {n.split(".")[1] for n, g in gemms.items() if isinstance(g, FP8Gemm)} == {"0", "2", "3"}

    model = nn.ModuleDict({"body": nn.ModuleList(nn.Linear(16, 16) for _ in range(3))})
    assert list(prepare(model, "mxfp4", last_blocks=1)) == ["body.0", "body.1"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("layers=mlp", "use all, video, attention"),
        ("layers=ffn include=ffn", "only one of them"),
        ("exclude=typo", "matches no layer that is included"),
        ("exclude=blocks", "leaves no layer"),
        ("first_blocks=2 last_blocks=2", "none of the model's 4 blocks"),
        ("edge_precision=fp8", "no effect without first_blocks"),
        ("weight_only=true activation_scale=unit", "leaves activations dense"),
        ("weight_only=true kernel=flashinfer", "no FP4 GEMM"),
        ("calibration_steps=5", "no effect without activation_scale=static"),
        ("activation_scale=static static_start=0.4", "needs a quantized step before it"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        chosen(*(f"precision.{override}" for override in overrides.split()))


def test_an_unknown_option_of_prepare_is_a_users_mistake():
    with pytest.raises(UserError, match="fp8: scalling"):
        linear("fp8", scalling="row")


@pytest.mark.parametrize(
    ("recipe", "error"),
    [("nvfp4_qat", 0.095), ("mxfp4", 0.112), ("fp8", 0.026), ("int8_qat", 0.007)],
)
def test_diagnostics_find_each_formats_known_error_on_gaussians(recipe, error):
    layer, _ = linear(recipe, 512)
    with watching(layer) as sums:
        layer(torch.randn(1, 2000, 512))
    assert statistics(sums)["/input_error"] == pytest.approx(error, rel=0.08)


def test_each_entry_of_a_list_of_layers_is_a_whole_name_that_must_match():
    def layers():
        return nn.ModuleDict({name: nn.Linear(16, 16) for name in ("to_q", "to_k", "out")})

    assert list(prepare(layers(), exclude=["to_q", "to_k"])) == ["out"]
    with pytest.raises(UserError, match="to_v"):
        prepare(layers(), exclude=["to_q", "to_v"])


def test_diagnostics_count_flushed_and_clipped_values():
    layer, _ = linear("nvfp4_qat", activation_scale="unit")
    x = torch.tensor([6.0] * 8 + [0.1] * 4 + [0.0] * 4 + [1e-4] * 16 + [5000.0] * 16 + [1.5] * 16)
    with watching(layer) as sums:
        layer(x[None, None])
    found = statistics(sums)
    assert (found["/input_flushed"], found["/input_clipped"]) == (20 / 64, 16 / 64)
