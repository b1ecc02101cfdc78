"""Each format against a reader that is not ours."""

import json
import shutil
import signal
import sys
from itertools import accumulate
from pathlib import Path

import diffusers
import pytest
import torch
from lightning.pytorch import Callback
from safetensors import safe_open
from safetensors.torch import load_file

import videodit
from tests.support.ltx2 import lightricks_tensors, save_single_file, stock_ltx2
from tests.support.models import denoiser
from tests.support.original import original_transformer, save_original
from tests.support.pipelines import edit_json, stock_pipeline
from tests.support.runs import QAT, SHORT, SMALL, callback, contents, listing, train, train_in_child
from videodit.cli.main import main
from videodit.export import dense as dense_export
from videodit.files.store import Store
from videodit.files.tensor_files import read_header, stream_tensors
from videodit.models import parts
from videodit.quant import nvfp4

CI = pytest.mark.ci
DENSE = "transformer/diffusion_pytorch_model.safetensors"
PACKED = "transformer/model.safetensors"
QUERY = "blocks.0.attn1.to_q"


def export(source, out, *words):
    assert main(["export", str(source), str(out), *words]) == 0
    return Path(out)


def as_the_forward_uses(run, expert="transformer"):
    """Each quantized layer's weight, read off its own product with the identity."""
    model = videodit.load(run).config.model
    words = [f"model={model.family}", f"model.pretrained={model.pretrained}", *QAT]
    words.append("precision.fused_scales=true")  # as a run decides
    found = denoiser(*words, "precision.weight_only=true", f"init_from={run}/export")
    layers = found.prepared[expert].damped.items()
    return {
        name: layer.product(torch.eye(layer.in_features)[None], None)[0].T for name, layer in layers
    }


def stock_packed(folder, expert="transformer"):
    kind = json.loads((folder / expert / "config.json").read_text())["_class_name"]
    return getattr(diffusers, kind).from_single_file(
        str(folder / expert / "model.safetensors"),
        config=str(folder / expert),
        quantization_config=diffusers.BFLQuantizationConfig(compute_dtype=torch.float32),
    )


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("t2v", ()),
        ("2.0", ()),
        pytest.param("t2v-a14b", ("ema.decay=0.5", "adapter=lora"), marks=CI),
    ],
)
@torch.no_grad()
def test_stock_diffusers_decodes_a_packed_export_to_the_forwards_own_weights(run, kind, overrides):
    with torch.enable_grad():
        trained = run(kind, *overrides)
    out = export(trained, "out", "--format=nvfp4")
    for expert in ["transformer", "transformer_2"][: 1 + ("a14b" in kind)]:
        model, used = stock_packed(out, expert), as_the_forward_uses(trained, expert)
        dense = load_file(trained / "export" / DENSE.replace("transformer", expert))
        stored = load_file(out / expert / "model.safetensors")
        assert {name.removesuffix(".input_scale") for name in stored if "input_s" in name} == set(
            used
        )
        found = model.dequantize().state_dict()
        expected = dense | {f"{name}.weight": weight for name, weight in used.items()}
        torch.testing.assert_close(dict(found), expected, rtol=2e-7, atol=0)


def test_torchao_decodes_it_too_and_its_layers_take_at_most_029_of_bf16():
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    train(
        "run",
        *QAT,
        "model.heads=4",
        "model.head_dim=48",
        "model.ffn_dim=768",
        "precision.fused_scales=false",
        "trainer.max_steps=2",
    )
    stored, dense = (
        load_file(export("run", "out", "--format=nvfp4") / PACKED),
        load_file(f"run/export/{DENSE}"),
    )
    layers = [name.removesuffix(".input_scale") for name in stored if name.endswith("input_scale")]
    assert len(layers) == 20
    for layer in layers:
        codes, scales, decode = (
            stored[f"{layer}.weight{end}"] for end in ("", "_scale", "_scale_2")
        )
        found = NVFP4Tensor(codes, scales, 16, torch.float32, decode).dequantize(torch.float32)
        expected = videodit.quant.quantize_nvfp4(dense[f"{layer}.weight"]).dequantize()
        torch.testing.assert_close(found, expected, rtol=2e-7, atol=0)
    own = [
        t.nbytes for n, t in stored.items() if n.rpartition(".")[0] in layers and "bias" not in n
    ]
    assert sum(own) <= 0.29 * sum(2 * dense[f"{layer}.weight"].numel() for layer in layers)


@CI
@pytest.mark.parametrize("kind", ["t2v", "2.3"])
def test_comfy_kitchen_decodes_the_comfyui_file(run, kind, monkeypatch):
    monkeypatch.syspath_prepend(Path(sys.prefix, "readers"))
    from comfy_kitchen import dequantize_nvfp4

    file, used = (
        export(run(kind), "model.safetensors", "--format=comfyui"),
        as_the_forward_uses(run(kind)),
    )
    stored = load_file(file)
    with safe_open(file, "pt") as opened:
        listed = json.loads(opened.metadata()["_quantization_metadata"])
    assert listed["format_version"] == "1.0" and len(listed["layers"]) == len(used)
    for (layer, details), expected in zip(listed["layers"].items(), used.values(), strict=True):
        codes, scales, decode = (
            stored[f"{layer}.weight{end}"] for end in ("", "_scale", "_scale_2")
        )
        found = dequantize_nvfp4(codes, decode, scales, torch.float32)
        torch.testing.assert_close(found, expected, rtol=2e-7, atol=0)
        assert details == {"format": "nvfp4"}
        assert (f"{layer}.input_scale" in stored) == (kind != "t2v")  # for Lightricks' code


@pytest.mark.parametrize("kind", ["flf2v", "vace", pytest.param("2.3", marks=CI)])
def test_a_dense_comfyui_file_has_the_original_names(tiny, tiny_ltx2, kind):
    if kind == "2.3":
        source = tiny_ltx2(kind)
        expected = lightricks_tensors(stock_ltx2(source))
    else:
        source = tiny(kind)
        expected = original_transformer(stock_pipeline(source, kind).transformer)
    found = load_file(
        export(source, "out", "--format=comfyui", "--dtype=fp32") / "model.safetensors"
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@CI
def test_a_model_from_a_single_file_goes_back_into_a_whole_one_and_into_a_pipeline(tiny_ltx2):
    stock = stock_ltx2(folder := tiny_ltx2("2.3"))
    file, gemma = save_single_file("ltx.safetensors", stock), f"model.text_encoder={folder}"
    found = export(file, "again.safetensors", "--format=comfyui", "--dtype=fp32", gemma)
    torch.testing.assert_close(load_file(found), load_file(file), rtol=0, atol=0)
    pipeline = export(file, "pipeline", "--dtype=fp32", gemma, "validation.shift=tokens")
    again = diffusers.DiffusionPipeline.from_pretrained(pipeline)
    torch.testing.assert_close(lightricks_tensors(again), lightricks_tensors(stock), rtol=0, atol=0)
    assert (
        again.scheduler.config.items()
        >= {k: v for k, v in stock.scheduler.config.items() if k[0] != "_"}.items()
    )


def test_a_runs_export_is_a_pipeline_that_samples_what_the_trainer_does(run):
    trained = run("t2v", "validation.solver=euler", precision=("precision=bf16",))
    pipeline = diffusers.DiffusionPipeline.from_pretrained(trained / "export")
    assert isinstance(pipeline, diffusers.WanPipeline) and pipeline.scheduler.config.shift == 5
    _, report = type(pipeline.transformer).from_pretrained(
        trained / "export/transformer", output_loading_info=True
    )
    assert not any(report.values())
    pipeline.set_progress_bar_config(disable=True)
    noise = torch.randn(
        1, 16, 2, 4, 4, generator=videodit.core.seeding.generator(0, "validation", 0)
    )
    negative = videodit.load(trained).config.validation.negative_prompt
    size = {"num_frames": 5, "height": 32, "width": 32, "num_inference_steps": 2}
    expected = (
        pipeline("a cat", negative, latents=noise, output_type="pt", **size)
        .frames[0]
        .movedim(1, -1)
    )
    found = videodit.load(trained).sample(
        "a cat", sigmas=pipeline.scheduler.sigmas[:-1].tolist(), shift=1
    )
    assert (found.pixels / 255 - expected).abs().max() < 0.6 / 255
    unipc = export(trained, "unipc", "validation.solver=unipc", "--transformer-only")
    parts = dict.fromkeys(["vae", "text_encoder", "tokenizer"])
    assert diffusers.WanPipeline.from_pretrained(unipc, **parts).scheduler.config.flow_shift == 5
    assert "DiffusionPipeline.from_pretrained" in (trained / "export/README.md").read_text()


@CI
@pytest.mark.parametrize("kind", ["i2v", "i2v-a14b"])
def test_the_original_layout_becomes_a_pipeline_that_needs_nothing_else(tiny, kind):
    stock = stock_pipeline(tiny(kind), kind)
    out = export(save_original(stock, tiny(kind), Path("original")), "out", "--dtype=fp32")
    shutil.rmtree("original")
    found = diffusers.DiffusionPipeline.from_pretrained(out)
    assert (type(found), found.config.boundary_ratio) == (type(stock), stock.config.boundary_ratio)
    for name, part in stock.components.items():
        if isinstance(part, torch.nn.Module):
            torch.testing.assert_close(getattr(found, name).state_dict(), part.state_dict())
    assert videodit.load(out).config.model.pretrained == str(out.absolute())


def test_comfyui_gets_dynamic_scales_where_it_has_them(run):
    def scaled(*words):
        out = export(run(), "out", "--format=comfyui", "--force", *words)
        names = (name for name in load_file(out / "model.safetensors") if "input_scale" in name)
        return {name.split(".")[1] for name in names}

    assert scaled("data.train=gone") == set()
    served, trained = (videodit.load(source).sample("a cat").pixels for source in ("out", run()))
    assert served.equal(trained)
    assert "`vae/wan_2.1_vae.safetensors` for *Load VAE*" in Path("out/README.md").read_text()
    assert scaled("precision.activation_scale=unit") == {"0", "1"}
    assert scaled("precision.first_blocks=1", "precision.edge_precision=fp8", "--nearest") == {"0"}


def test_input_scales_are_the_trained_ones_or_else_calibrated(run):
    static = run("t2v", "precision.activation_scale=static", "precision.static_start=1")
    amax = load_file(static / "export/transformer.recipe.safetensors")[f"{QUERY}.input_amax"]
    scales = [
        load_file(export(source, f"out{n}", "--format=nvfp4", *more) / PACKED)[
            f"{QUERY}.input_scale"
        ]
        for n, (source, *more) in enumerate(
            [(static,), (run(),), (run(), "precision.activation_scale=unit")]
        )
    ]
    assert scales[0].item() == pytest.approx(amax.item() / 2688, rel=1e-6)
    assert scales[0] != scales[1] and 0.5 < scales[1] / scales[0] < 2
    assert scales[2] == 1


@pytest.mark.parametrize(
    ("precision", "more", "dtype", "said"),
    [
        ("bf16", [], torch.uint8, "20 quantized layers, after training (PTQ)"),
        (
            "bf16",
            ["precision=nvfp4_qat", "precision.layers=self_attention", "--dtype=fp32"],
            torch.uint8,
            "8 layers packed",
        ),
        ("fp8", ["--dtype=bf16"], torch.float8_e4m3fn, "FP8, 20 quantized layers\n"),
    ],
)
def test_a_dense_run_is_packed_after_training_and_an_fp8_one_as_fp8(
    run, precision, more, dtype, said, capsys
):
    trained = run("t2v", precision=(f"precision={precision}",))
    out = export(trained, "out", "--format=nvfp4", "--nearest", *more)
    assert said in capsys.readouterr().out
    stored = load_file(out / PACKED)
    assert stored[f"{QUERY}.weight"].dtype == dtype
    assert stored["proj_out.weight"].dtype == (
        torch.bfloat16 if precision == "fp8" else torch.float32
    )
    found, dense = (
        stock_packed(out).dequantize().state_dict(),
        load_file(trained / "export" / DENSE),
    )
    error = (found[f"{QUERY}.weight"] - dense[f"{QUERY}.weight"]).norm() / dense[
        f"{QUERY}.weight"
    ].norm()
    assert 0.01 < error < (0.04 if precision == "fp8" else 0.12)


@CI
def test_adapters_load_in_stock_diffusers_in_both_kinds_of_keys(run, tiny):
    trained = run(
        "t2v-a14b",
        "adapter=lora",
        "adapter.alpha=64",
        "method.shift=7",
        precision=("precision=bf16",),
    )
    out = export(trained, "out", "--format=lora")
    assert contents(out).keys() == {
        out / f.name for f in export(trained / "export", "again", "--format=lora").iterdir()
    }
    for stem in ("adapter", "comfyui"):
        stock = stock_pipeline(tiny("t2v-a14b"), "t2v-a14b")
        stock.load_lora_weights(out, weight_name=f"{stem}_high_noise.safetensors")
        stock.fuse_lora()
        stock.unload_lora_weights()
        torch.testing.assert_close(
            dict(stock.transformer.state_dict()), load_file(trained / "export" / DENSE)
        )
    assert "diffusion_model.blocks.0.self_attn.q.lora_A.weight" in load_file(
        out / "comfyui_low_noise.safetensors"
    )


@pytest.mark.parametrize("fault", ["nibbles", "swizzle"])
def test_a_wrong_layout_is_caught_and_nothing_is_left(run, monkeypatch, fault, capsys):
    trained, write = run(), nvfp4.NVFP4Tensor.tensors
    monkeypatch.setattr(nvfp4, "unswizzle", lambda scales: scales)
    if fault == "nibbles":  # and then the scales are right again
        monkeypatch.setattr(
            nvfp4.NVFP4Tensor, "tensors", lambda w, _, amax: write(w, "modelopt", amax)
        )
    assert main(["export", str(trained), "out/model.safetensors", "--format=comfyui"]) == 1
    assert "do not read back as the model's" in capsys.readouterr().err
    assert listing("out") == []


def test_nothing_is_overwritten_unasked(run, capsys):
    trained, before = str(run()), contents(export(run(), "out", "--transformer-only"))
    edit_json(shutil.copytree("out/transformer", Path("short")) / "config.json", num_layers=3)
    Path("notes").mkdir()
    Path("notes/mine.txt").touch()
    Path("model.safetensors").touch()
    for words, message in [
        ([trained, "out"], "or add --force"),
        ([trained, "notes", "--force"], "is not an empty folder"),
        (["out", "out", "--force"], "holds weights that out needs"),
        ([trained, f"{trained}/export", "--force", "--format=nvfp4"], "belongs to that run"),
        (["out", "new", "model.transformer=short"], "differ in blocks.2"),
        ([trained, "model.safetensors", "--format=comfyui"], "exists"),
        ([trained, "new", "--format=lora"], "has no adapter"),
        ([trained, "new", "optim.lr=1"], "has no effect here"),
    ]:
        assert main(["export", *words]) == 2
        assert message in capsys.readouterr().err
    assert contents("out") == before and listing(".") == [
        "model.safetensors",
        "notes",
        "out",
        "short",
    ]
    assert listing(export(trained, "out", "--force", "--format=nvfp4") / "transformer") == [
        "config.json",
        "model.safetensors",
    ]


def test_a_run_is_exported_without_room_for_its_encoders_and_converts_when_started_again(
    tiny_wan, monkeypatch, capsys
):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(parts, "_copy", full)
    settings = [*SHORT, f"model.pretrained={tiny_wan}", "trainer.max_steps=1"]
    train("run", base=settings)
    assert "is not a whole pipeline: No space" in capsys.readouterr().out
    assert listing("run/export") == [
        "README.md",
        "model_index.json",
        "scheduler",
        "transformer",
        "videodit.json",
    ]
    train("run", "callbacks.export.formats=[comfyui]", base=settings)
    assert "model.safetensors" in listing("run/export-comfyui")


def test_the_memory_that_packing_takes_does_not_grow_with_the_number_of_blocks():
    def peak(layers):
        size = [f"model.layers={layers}", "model.ffn_dim=2048", "trainer.max_steps=1"]
        train(f"run{layers}", *QAT, *size)
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            export(f"run{layers}", f"out{layers}", "--format=nvfp4", "--calibration-passes=2")
        events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
        return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))

    ffn = 2 * 2048 * 32 * 4  # the bytes of one block's two large matrices
    few, many = peak(1), peak(6)
    assert ffn < few and many - few < ffn


def test_a_streamed_file_is_what_the_library_reads():
    tensors = {
        "odd": torch.ones(3, dtype=torch.uint8),
        "half": torch.randn(3).bfloat16(),
        "one": torch.tensor(2.5),
    }
    stream_tensors(Path("a.safetensors"), tensors.items(), {"key": "é"})
    torch.testing.assert_close(load_file("a.safetensors"), tensors)
    assert read_header(Store("."), "a.safetensors").metadata["key"] == "é"


@CI
def test_the_callback_writes_more_formats_from_sharded_ranks():
    ranks = ["strategy=fsdp", "trainer.devices=2", "ema.decay=0.5", "model.variant=nano-a14b"]
    train("run", *QAT, *ranks, "callbacks.export.formats=[nvfp4,comfyui]", base=SMALL)
    assert {"model_high_noise.safetensors", "model_low_noise.safetensors"} < set(
        listing("run/export-comfyui")
    )
    offline = export("run", "out", "--format=nvfp4")
    torch.testing.assert_close(
        *(load_file(f"{f}/{PACKED}") for f in (offline, "run/export-nvfp4")), rtol=0, atol=0
    )


class InterruptExport(Callback):
    """Fails or signals rank zero once the export has gathered its first tensor."""

    def __init__(self, how):
        self.how = how

    def on_train_start(self, trainer, module):
        def interrupt(*_):
            if self.how == "full_disk":
                raise OSError("No space left on device")
            signal.raise_signal(signal.SIGTERM)

        dense_export.check_finite = interrupt


@CI
@pytest.mark.parametrize(("how", "status"), [("full_disk", 1), ("signal", 143)])
def test_an_export_that_is_cut_short_leaves_no_rank_waiting(how, status):
    ranks = ["strategy=fsdp", "trainer.devices=2", "adapter=lora", "trainer.max_steps=1"]
    interrupt = callback(InterruptExport, how=how)
    assert train_in_child(*SMALL, *ranks, "run.dir=run", interrupt) == status
    assert not Path("run/export").exists() and listing("run/checkpoints") == ["step-000001"]
