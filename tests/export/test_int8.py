"""Rotated INT8 from a run to ComfyUI's file, and back."""

import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import videodit
from tests.support.fp4 import relative_error
from tests.support.layouts import LAYOUTS
from tests.support.runs import SMALL, series, train
from videodit import UserError
from videodit.cli.main import main
from videodit.models.weight_files import read_weights
from videodit.quant.calibration import effort
from videodit.quant.int8 import quantize_int8

BASE = [*SMALL, "precision.compute_dtype=fp32", "optim.lr=0.01"]
LAYER = "blocks.0.ffn.2"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return train(tmp_path_factory.mktemp("dense"), base=BASE).dir


def pixels(source, *overrides, **options):
    return videodit.load(source, overrides, **options).sample("a prompt").pixels.float()


def served_weight(source, *overrides):
    return (
        videodit.load(source, overrides)
        .denoiser.transformer.blocks[0]
        .ffn.net[2]
        .effective_weight()
    )


def test_a_run_in_int8_is_exported_as_it_trained():
    run = train("run", "precision=int8_qat", "callbacks.export.formats=[comfyui]", base=BASE).dir
    with safe_open(run / "export-comfyui/model.safetensors", "pt") as file:
        layers = json.loads(file.metadata()["_quantization_metadata"])["layers"]
        stored = [file.get_tensor(f"{LAYER}.{name}") for name in ("weight", "weight_scale")]
    assert layers[LAYER] == {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 16}
    assert [(x.dtype, x.shape) for x in stored] == [
        (torch.int8, (32, 32)),
        (torch.float32, (32, 1)),
    ]
    assert main(["export", str(run), "exact", "--format=comfyui", "--dtype=fp32"]) == 0
    assert pixels("exact").equal(pixels(run))
    assert pixels("exact", offload=True).equal(pixels(run))


@pytest.mark.ci
def test_quantize_to_int8_writes_its_own_codes_and_a_report(dense, monkeypatch, no_dinov2, capsys):
    monkeypatch.setitem(effort.EFFORTS, "quick", effort.Effort(16, 4096, 4))
    command = ["quantize", str(dense), "out", "--to=int8", "--effort=quick", "--samples=3"]
    assert main([*command, "--format=nvfp4"]) == 2
    assert "only ComfyUI's layout" in capsys.readouterr().err
    assert main([*command, "--seeds=1", "--dtype=fp32"]) == 0
    assert served_weight("out").codes.equal(load_file("out/model.safetensors")[f"{LAYER}.weight"])
    assert (pixels("out") - pixels(dense)).abs().mean() < 0.5
    assert Path("out-report/report.html").exists()
    assert main(["export", "out", "twice", "--format=nvfp4"]) == 2
    assert "a second time" in capsys.readouterr().err


def test_a_packed_nvfp4_model_is_sampled_through_int8_on_request(dense, capsys):
    assert (
        main(
            [
                "export",
                str(dense),
                "packed",
                "--format=nvfp4",
                "--nearest",
                "--calibration-passes=1",
            ]
        )
        == 0
    )
    through, own = served_weight("packed", "precision=int8"), served_weight("packed")
    assert relative_error(through.dequantize(), own.dequantize()) < 0.01
    assert main(["sample", "packed", "precision=int8", "--prompt=x", "--out=a.mp4"]) == 0
    printed = capsys.readouterr().out
    assert (
        "INT8 W8A8, rotated" in printed and "a.mp4 in 0:0" in printed and "Peak memory" in printed
    )


def test_a_comfyui_file_is_a_pretrained_transformer_whose_codes_come_back(run, tiny_wan):
    trained = run("t2v", precision=("precision=int8",))
    assert main(["export", str(trained), "int8.safetensors", "--format=comfyui"]) == 0
    found = served_weight(tiny_wan, "model.transformer=int8.safetensors", "precision=int8")
    assert found.codes.equal(load_file("int8.safetensors")[f"{LAYER}.weight"])


def test_an_integer_layer_that_says_nothing_of_its_rotation_is_refused():
    packed = quantize_int8(torch.randn(8, 256))
    save_file({"a.weight": packed.codes, "a.weight_scale": packed.scale}, "bare.safetensors")
    with pytest.raises(UserError, match="integer format other than"):
        dict(read_weights([Path("bare.safetensors")]))


@pytest.mark.ci
@pytest.mark.parametrize("rotated", [True, False])
def test_it_reads_what_comfy_kitchen_writes(monkeypatch, rotated):
    monkeypatch.syspath_prepend(Path(sys.prefix, "readers"))
    from comfy_kitchen.tensor.int8 import TensorWiseINT8Layout as Layout

    codes, details = Layout.quantize(torch.randn(24, 512), per_channel=rotated, convrot=rotated)
    tensors = {f"a.weight{key}": x for key, x in Layout.state_dict_tensors(codes, details).items()}
    text = json.dumps({"format": "int8_tensorwise", "convrot": rotated}).encode()
    save_file(tensors | {"a.comfy_quant": torch.tensor(list(text)).byte()}, "theirs.safetensors")
    ((name, found),) = read_weights([Path("theirs.safetensors")])
    assert name == "a.weight"
    torch.testing.assert_close(found, Layout.dequantize(codes, details))


@pytest.mark.ci
def test_tensor_parallelism_rotates_as_one_process_does(capsys):
    wide = [*BASE, "precision=int8", "model.head_dim=256", "model.ffn_dim=512", "model.layers=1"]
    wide += ["trainer.max_steps=3", "optim.lr=1e-3"]
    split = train("split", *LAYOUTS["tensor"], base=wide).dir
    assert series(split) == pytest.approx(series(train("one", base=wide).dir), rel=1e-3)
    with pytest.raises(UserError, match=r"blocks of 256.*precision\.rotate=false"):
        train("narrow", "precision=int8", *LAYOUTS["tensor"], base=BASE)
