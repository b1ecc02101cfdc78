"""`--format modelopt` against ModelOpt's own exporter, and the one scale of fused layers."""

import json
import re
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import videodit
from tests.support.layouts import assert_same_training, layouts
from tests.support.runs import QAT, ROOT, listing, train
from tests.support.videos import write_clips
from videodit.cli.main import main
from videodit.quant import prepare, quantize_nvfp4
from videodit.quant.nvfp4 import unpack_codes

CI = pytest.mark.ci
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
FUSED = "precision.fused_scales=true"
SELF = [f"blocks.1.attn1.to_{x}" for x in "qkv"]
CROSS = [f"blocks.1.attn2.to_{x}" for x in "kv"]
AGAIN = "rounds those weights again"
KINDS = {
    "nvfp4": "precision=nvfp4_qat",
    "w4a16": "precision=nvfp4_qat precision.weight_only=true",
    "fp8": "precision=fp8",
    "rows": "precision=fp8 precision.scaling=row",
    "mixed": "precision=nvfp4_qat precision.first_blocks=1 precision.edge_precision=fp8",
}


def export(source, out, *words, form="modelopt"):
    assert main(["export", str(source), out, f"--format={form}", *words]) == 0
    return Path(out)


def global_scales(folder, layers):
    stored = load_file(Path(folder, WEIGHTS))
    return {stored[f"{layer}.weight_scale_2"].item() for layer in layers}


def settings_of(folder):
    return json.loads(Path(folder, "transformer/config.json").read_text())["quantization_config"]


@pytest.fixture(scope="module")
def theirs(tiny_wan, tmp_path_factory):
    folder = tmp_path_factory.mktemp("modelopt")
    program = [sys.executable, ROOT / "tests/support/modelopt_exporter.py", tiny_wan]
    subprocess.run([*program, *(folder / kind for kind in KINDS)], check=True)
    return folder


@CI
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_what_modelopts_exporter_writes(tiny_wan, theirs, kind):
    data = [f"data.train={write_clips(Path('clips'), 1)}", "data.frames=5", "data.height=32"]
    words = ["--nearest", *KINDS[kind].split(), *data, "data.width=32", "--dtype=fp32"]
    form = "modelopt" if kind in ("nvfp4", "fp8") else "vllm-omni"  # no other engine reads those
    ours, theirs = export(tiny_wan, "out", *words, form=form), theirs / kind
    assert set(listing(ours)) > set(listing(theirs))

    found, expected = (load_file(folder / WEIGHTS) for folder in (ours, theirs))
    if form == "vllm-omni":  # which has that engine's names for the FFN
        found = {name.replace(".net_", ".net."): tensor for name, tensor in found.items()}
    assert {n: (t.dtype, t.shape) for n, t in found.items()} == {
        n: (t.dtype, t.shape) for n, t in expected.items()
    }
    for name, tensor in expected.items():
        if tensor.itemsize == 1:  # ties may round either way, and a zero has either sign
            decode = unpack_codes if tensor.dtype == torch.uint8 else torch.Tensor.float
            assert (decode(found[name]) != decode(tensor)).float().mean() < 0.02
        elif ".weight_scale" in name:
            torch.testing.assert_close(found[name], tensor, rtol=1e-5, atol=0)

    if form != "modelopt":
        return
    found, expected = settings_of(ours), settings_of(theirs)
    layers = {name.rpartition(".")[0] for name in load_file(ours / WEIGHTS) if "norm" not in name}
    ignored = (each.pop("ignore") for each in (found, expected))
    dense = [{n for n in layers if any(fnmatch(n, p) for p in patterns)} for patterns in ignored]
    assert dense[0] == dense[1] and found.pop("quant_type") == found["quant_algo"]
    for each in (found, expected):
        del each["producer"]
        each["config_groups"] = sorted(each["config_groups"].values(), key=lambda g: g["targets"])
    assert found == expected


def test_a_default_qat_run_is_exported_and_served_as_it_trained(capsys):
    run = train("run", *QAT, "precision.compute_dtype=fp32").dir
    out = export(run, "out")
    assert AGAIN not in capsys.readouterr().out + (out / "README.md").read_text()
    dense = load_file(run / "export" / WEIGHTS)
    for group in (SELF, CROSS):
        amax = max(dense[f"{layer}.weight"].bfloat16().abs().max().item() for layer in group)
        assert list(global_scales(out, group)) == pytest.approx([amax / (6 * 448)], rel=1e-6)
    assert len(global_scales(out, [*CROSS, "blocks.1.attn2.to_q"])) == 2
    assert settings_of(out)["quant_algo"] == "NVFP4"

    for source in (run, out):
        served = videodit.load(source).denoiser.transformer
        joined = quantize_nvfp4(torch.cat([dense[f"{layer}.weight"] for layer in SELF]))
        weights = [served.get_submodule(layer).effective_weight().dequantize() for layer in SELF]
        assert torch.cat(weights).equal(joined.dequantize())


@pytest.mark.parametrize("kernel", ["reference", "auto"])
def test_fused_layers_compute_and_are_damped_as_one_joined_layer(kernel):
    attention = torch.nn.ModuleDict({f"to_{x}": torch.nn.Linear(32, 16) for x in "qkv"})
    attention.to_k.weight.data *= 7
    joined = torch.nn.Sequential(torch.nn.Linear(32, 48))
    for name in ("weight", "bias"):
        getattr(joined[0], name).data = torch.cat([getattr(x, name) for x in attention.values()])
    fused = prepare(torch.nn.ModuleDict({"attn1": attention}), fused_scales=True, kernel=kernel)
    whole, x = prepare(joined, kernel=kernel), torch.randn(2, 5, 32)
    torch.testing.assert_close(torch.cat([layer(x) for layer in attention.values()], 2), joined(x))
    fused.damp(0.5)
    whole.damp(0.5)
    assert torch.cat([layer.weight for layer in attention.values()]).equal(joined[0].weight)


@pytest.mark.parametrize("layout", layouts(ci="fsdp tensor", long="zero3"))
def test_ranks_share_the_scale_of_whole_weights(shared, layout):
    settings = [*shared, *QAT, FUSED, "precision.damping=50", "trainer.max_steps=2"]
    train("alone", base=settings)
    train("run", *layout, base=settings)
    assert_same_training("run", "alone", 2e-3)


def test_a_run_without_them_is_told_that_it_is_rounded_again(run, capsys):
    out = export(run("t2v", "precision.fused_scales=false"), "out")
    assert AGAIN in capsys.readouterr().out and AGAIN in (out / "README.md").read_text()
    assert len(global_scales(out, SELF)) == 1
    assert {"model_index.json", "vae", "text_encoder", "tokenizer"} < set(listing(out))
    half = ["precision=nvfp4_qat", "precision.exclude=attn1.to_v"]
    assert main(["export", str(run()), "half", "--format=modelopt", "--nearest", *half]) == 2
    assert "as one layer" in capsys.readouterr().err


@CI
def test_quantize_calibrates_under_one_scale_and_spares_whole_groups(capsys):
    dense = train("dense", "validation.steps=8", "precision.compute_dtype=fp32").dir
    options = ["--format=modelopt", "--effort=quick", "--samples=3", "--seeds=0"]
    assert main(["quantize", str(dense), "out", *options]) == 0
    assert AGAIN not in capsys.readouterr().out
    assert len(global_scales("out", SELF)) == len(global_scales("out", CROSS)) == 1
    going_on = [*QAT, "init_from=out", "validation.keep_best=false", "trainer.max_steps=1"]
    with pytest.raises(videodit.UserError, match=FUSED):
        train("next", *going_on, "precision.fused_scales=false")
    assert train("next", *going_on).step == 1

    assert main(["quantize", str(dense), "larger", *options, "--size=1KB"]) == 2
    smallest = 1e6 * float(re.search(r"takes\s(\S+)GB", capsys.readouterr().err)[1])
    assert main(["quantize", str(dense), "larger", *options, f"--size={smallest + 6}KB"]) == 0
    assert len(settings_of("larger")["config_groups"]) + len(settings_of("larger")["ignore"]) > (
        1 + len(settings_of("out")["ignore"])
    )
