"""Each precision in the trainer."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import videodit
from tests.support.layouts import LAYOUTS, layouts
from tests.support.runs import QAT, SMALL, rows, series, signal_at, train
from videodit import UserError
from videodit.cli.main import main
from videodit.core.signals import Stopped
from videodit.quant import quantize_nvfp4

pytestmark = pytest.mark.ci

ARMS = {
    "nvfp4_attn_qat": "precision=nvfp4_attn_qat",
    "qk": "precision=attn_qat precision.attention=qk",
    "fp8": "precision=fp8",
    "fp8-row": "precision=fp8 precision.scaling=row",
    "mxfp4": "precision=mxfp4",
    "int8_qat": "precision=int8_qat precision.rotate=false",  # too narrow to split its groups
    "weight_only": "precision=nvfp4_qat precision.weight_only=true precision.backward=dequantized",
    "edges": "precision=nvfp4_qat precision.first_blocks=1 precision.edge_precision=fp8",
}
RECOMPUTED = "trainer.activation_checkpointing=full"


@pytest.mark.parametrize("arm", ARMS)
def test_each_arm_differs_from_dense_and_is_unchanged_by_recomputation(shared, arm):
    settings = [
        *ARMS[arm].split(),
        "precision.start=0",
        "trainer.max_steps=1",
        "validation.every=0",
    ]
    plain = train("plain", *settings, base=shared).metrics
    again = train("recomputed", *settings, RECOMPUTED, base=shared).metrics
    dense = train("dense", *settings[-2:], base=shared).metrics
    for key in ("train/loss", "train/grad_norm"):
        assert plain[key] == again[key] != dense[key]
        assert plain[key] == pytest.approx(dense[key], rel=0.2)


def tier(arm, layout):
    if (arm, layout) == ("nvfp4_attn_qat", "ulysses"):
        return ()
    in_ci = [
        ("fp8", "ulysses"),
        ("fp8-row", "tensor"),
        ("mxfp4", "fsdp"),
        ("nvfp4_attn_qat", "zero3"),
    ]
    return pytest.mark.ci if (arm, layout) in in_ci else pytest.mark.long


@pytest.mark.parametrize(
    ("arm", "layout"),
    [
        pytest.param(arm, layout, marks=tier(arm, layout))
        for arm in ARMS
        for layout in ("fsdp", "ulysses", "tensor", "zero3")
        if (arm, layout) != ("mxfp4", "tensor")  # this model's FFN is three blocks wide
    ],
)
def test_each_arms_first_step_equals_one_process(shared, arm, layout):
    settings = [
        *ARMS[arm].split(),
        "precision.start=0",
        "trainer.max_steps=1",
        "validation.every=0",
    ]
    one = train("one", *settings, base=shared).metrics
    found = train("run", *settings, RECOMPUTED, *LAYOUTS[layout], base=shared).metrics
    assert found["train/loss"] == pytest.approx(one["train/loss"], rel=1e-5)
    # MXFP4's weight gradient has blocks along the tokens, and each rank starts its own.
    tolerance = 0.05 if (arm, layout) == ("mxfp4", "ulysses") else 1e-4
    assert found["train/grad_norm"] == pytest.approx(one["train/grad_norm"], rel=tolerance)


def test_fp4_attention_is_refused_with_a_ring():
    with pytest.raises(UserError, match=r"use strategy\.ulysses"):
        videodit.compose(["precision=attn_qat", *LAYOUTS["ring"]])


def test_stochastic_rounding_repeats_across_a_restart(shared):
    settings = ["precision=mxfp4", "precision.stochastic_rounding=true", "trainer.max_steps=3"]
    train("unbroken", *settings, base=shared)
    with pytest.raises(Stopped):
        train("run", *settings, signal_at(1, "SIGTERM"), base=shared)
    train("run", *settings, base=shared)
    assert series("run", "train/grad_norm") == series("unbroken", "train/grad_norm")


STATIC = [*QAT, "precision.activation_scale=static", "precision.static_start=4"]
STATIC += ["precision.calibration_steps=3"]


def scales(run):
    return load_file(f"{run}/export/transformer.recipe.safetensors")


@pytest.mark.parametrize("layout", layouts(quick="ddp", long="ulysses-tensor zero3"))
def test_training_finishes_on_static_scales_that_no_layout_or_restart_changes(shared, layout):
    train("dynamic", *QAT, base=shared)
    train("static", *STATIC, "validation.every=1", base=shared)
    same = [series("static")[step] == series("dynamic")[step] for step in range(1, 7)]
    assert same == [True] * 4 + [False] * 2
    assert len(scales("static")) == 20
    assert all(key.endswith(".input_amax") for key in scales("static"))

    with pytest.raises(Stopped):
        train("run", *STATIC, *layout, signal_at(3, "SIGTERM"), base=shared)
    with pytest.raises(Stopped):
        train("run", *STATIC, signal_at(5, "SIGTERM"), base=shared)
    train("run", *STATIC, base=shared)
    torch.testing.assert_close(scales("run"), scales("static"), rtol=0.01, atol=0)
    assert main(["export", "run", "again/export"]) == 0
    torch.testing.assert_close(scales("again"), scales("run"), rtol=0, atol=0)


@pytest.mark.parametrize("layout", layouts(ci="ulysses-tensor", long="zero3"))
def test_diagnostics_of_split_layers_are_those_of_whole_ones(shared, layout):
    settings = [*QAT, "log.quantization_every=1", "trainer.max_steps=1", "validation.every=0"]
    one = train("one", *settings, base=shared).metrics
    found = train("run", *settings, *layout, base=shared).metrics
    weights = [key for key in one if key.startswith("quant/") and "/weight_" in key]
    assert [found[key] for key in weights] == pytest.approx([one[key] for key in weights], abs=1e-3)


def test_diagnostics_are_logged_at_their_interval_and_change_nothing():
    train("plain", *QAT)
    train("run", *QAT, "log.quantization_every=4")
    assert series("run") == series("plain")
    logged = [row for row in rows("run") if any(key.startswith("quant/") for key in row)]
    assert [(row["step"], len(row)) for row in logged] == [(4, 1 + 20 * 6), (6, 1 + 20 * 6)]
    assert 0.07 < logged[0]["quant/transformer.blocks.1.ffn.net.2/weight_error"] < 0.12
    with pytest.raises(UserError, match="needs a precision with quantized linears"):
        train("dense", "log.quantization_every=4")


@pytest.mark.parametrize("precision", [[], [*QAT, "precision.exclude=to_k"]])
def test_sensitivity_finds_a_fragile_layer_and_its_config_spares_it(shared, precision, capsys):
    train("run", *precision, "trainer.max_steps=1", "ema.decay=0", base=shared)
    file = Path("run/checkpoints/step-000001/student/transformer.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights["blocks.0.attn2.to_out.0.weight"] *= 50
    save_file(weights, file)
    record = file.parents[1] / "checkpoint.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"files": {}, "checksum": None}))

    assert main(["sensitivity", "run", "--keep", "2", "--samples", "2", "--out", "my dir"]) == 0
    found = json.loads(Path("my dir/sensitivity.json").read_text())
    assert "blocks.0.attn2.to_out.0" in found["kept"]
    assert found["without_worst"] < 0.8 * found["everything"]
    assert "--config-dir 'my dir' precision=spared" in capsys.readouterr().out

    assert main(["train", *SMALL, "--config-dir", "my dir", "precision=spared", "run.dir=b"]) == 0
    layers = json.loads(Path("b/export/videodit.json").read_text())["quantized_layers"]
    assert set(layers["transformer"]) == set(found["layers"]) - set(found["kept"])
    assert f"start: {0 if precision else 0.6}\n" in Path("b/config.yaml").read_text()
    assert main(["sensitivity", "run", "--out", "my dir"]) == 2


@pytest.mark.parametrize(
    "layout", layouts(quick="tensor", ci="zero2", long="fsdp ddp zero3-offload")
)
def test_damping_rises_with_the_step_once_quantization_is_on_under_any_layout(shared, layout):
    settings = ["precision=nvfp4_qat", "precision.start=1", "trainer.max_steps=3"]
    settings += ["optim.lr=1e-20", "ema.decay=0", "validation.every=0", "precision.first_blocks=1"]
    for name, damping, own in [("still", 0, []), ("run", 0.5e20, layout)]:
        train(name, *settings, f"precision.damping={damping}", *own, base=shared)
    file = "export/transformer/diffusion_pytorch_model.safetensors"
    expected = load_file(f"still/{file}")
    fused = [["attn1.to_q", "attn1.to_k", "attn1.to_v"], ["attn2.to_k", "attn2.to_v"]]
    alone = ["attn1.to_out.0", "attn2.to_q", "attn2.to_out.0", "ffn.net.0.proj", "ffn.net.2"]
    for group in (*fused, *([layer] for layer in alone)):  # each has one global scale
        joined = torch.cat([expected[f"blocks.1.{layer}.weight"] for layer in group])
        for rate in (0.5 * 2 / 3, 0.5):
            joined = joined.lerp(quantize_nvfp4(joined).dequantize(), rate)
        for layer, weight in zip(group, joined.chunk(len(group)), strict=True):
            expected[f"blocks.1.{layer}.weight"] = weight
    torch.testing.assert_close(load_file(f"run/{file}"), expected, rtol=0, atol=1e-6)
