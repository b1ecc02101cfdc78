"""What running LTX-2's exports in Lightricks' code and in ComfyUI has shown them to need."""

import json
from pathlib import Path

import diffusers
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import videodit
from tests.support.ltx2 import SHORT, lightricks_tensors, save_split_files, stock_ltx2
from tests.support.models import FP32, denoiser
from tests.support.runs import QAT, series, train
from tests.support.sounds import write_mixed
from videodit.cli.main import main

CI = pytest.mark.ci
BEFORE_THE_CONNECTORS = {
    "caption_proj_before_connector": True,
    "caption_projection_first_linear": False,
    "caption_projection_second_linear": False,
    "caption_proj_input_norm": False,
}


def exported(source, *words):
    assert main(["export", str(source), "out", "--format=comfyui", *words]) == 0
    with safe_open("out/model.safetensors", "pt") as opened:
        return load_file("out/model.safetensors"), opened.metadata()


@pytest.mark.parametrize("version", ["2.0", "2.3"])
def test_a_dense_export_is_a_whole_checkpoint_in_bf16(tiny_ltx2, version):
    tensors, metadata = exported(tiny_ltx2(version))
    expected = lightricks_tensors(stock_ltx2(tiny_ltx2(version)))
    expected = {name: t if "table" in name else t.bfloat16() for name, t in expected.items()}
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)

    config, is_later = json.loads(metadata["config"]), version == "2.3"
    assert metadata["model_version"] == f"{version}.0"
    said = {key: v for key, v in config["transformer"].items() if key in BEFORE_THE_CONNECTORS}
    assert said == (BEFORE_THE_CONNECTORS if is_later else {})
    steps = ["compress_space", "compress_time"] if is_later else ["compress_all"]
    assert [name for name, _ in config["vae"]["decoder_blocks"][1::2]] == steps + 2 * [
        "compress_all"
    ]
    assert config["vae"].get("spatial_padding_mode") == ("zeros" if is_later else None)
    assert config["vae"]["decoder_base_channels"] == 8 and not config["vae"]["causal_decoder"]
    assert config["audio_vae"]["model"]["params"]["ddconfig"]["mid_block_add_attention"] is False
    assert ("bwe" in config["vocoder"]) == is_later
    card = Path("out/README.md").read_text()
    assert "`models/checkpoints`" in card and "--checkpoint-path model.safetensors" in card


@pytest.mark.parametrize(
    ("precision", "stored", "flag"),
    [
        ("nvfp4_qat", torch.uint8, "nvfp4-prequant"),
        pytest.param("fp8", torch.float8_e4m3fn, "fp8-scaled-mm", marks=CI),
        ("nvfp4_qat precision.first_blocks=1 precision.edge_precision=fp8", torch.uint8, "nvfp4"),
    ],
)
def test_a_packed_export_has_one_format_and_all_its_scales(run, precision, stored, flag):
    tensors, metadata = exported(run("2.0"), "--nearest", *f"precision={precision}".split())
    layers = json.loads(metadata["_quantization_metadata"])["layers"]
    assert len(layers) == (12 if "edge" in precision else 24)
    for layer, details in layers.items():
        assert tensors.pop(f"{layer}.weight").dtype == stored
        assert json.loads(tensors.pop(f"{layer}.comfy_quant").numpy().tobytes()) == details
        scale = tensors.pop(f"{layer}.weight_scale")
        for scalar in (
            tensors.pop(f"{layer}.weight_scale_2", scale),
            tensors.pop(f"{layer}.input_scale"),
        ):
            assert (scalar.dtype, scalar.shape) == (torch.float32, ()) and 0 < scalar < 1
    assert {t.dtype for name, t in tensors.items() if "table" not in name} == {torch.bfloat16}
    assert f"--quantization {flag}" in Path("out/README.md").read_text()
    assert videodit.load("out").sample("a cat", steps=1).pixels.float().std() > 0


@torch.no_grad()
def velocity(folder, *overrides, change=None, **conditions):
    model = denoiser("model=ltx2", f"model.pretrained={folder}", "model.audio=true", *overrides)
    if change:
        change(model.transformer)
    torch.manual_seed(0)
    latents = {"video": torch.randn(1, 16, 3, 2, 2), "audio": torch.randn(1, 5, 32)}
    conditions |= {"text": torch.randn(1, 4, 64), "audio_text": torch.randn(1, 4, 32)}
    conditions |= {"fps": torch.tensor([24.0]), "sounding": torch.tensor([True])}
    return model("transformer", latents, torch.tensor([0.6]), conditions)


def test_a_clean_frame_has_its_own_scale_and_shift_and_the_sounds_gate(tiny_ltx2):
    """With either embedder made blind to time, the makers' rule is one of diffusers' two."""
    given = {"given": torch.tensor([[True, False, False]])}
    for blind, same in [("a2v_gate", "false"), ("scale_shift", "true")]:

        def change(model, blind=blind):
            model.get_parameter(f"av_cross_attn_video_{blind}.linear.weight").zero_()

        found = {
            rule: velocity(tiny_ltx2("2.3"), f"model.cross_timestep={rule}", change=change, **given)
            for rule in ("gate", "true", "false")
        }
        torch.testing.assert_close(found["gate"], found[same])
        assert not torch.allclose(found["true"]["video"], found["false"]["video"], atol=1e-3)


@pytest.mark.parametrize("prefix", [0, 2])
def test_25_marks_the_first_frame_of_the_video_and_none_of_a_reference(tiny_ltx2, prefix):
    seen = []

    def watch(model):
        model.proj_in.register_forward_hook(lambda *call: seen.append(call[2]))
        model.transformer_blocks[0].register_forward_pre_hook(lambda _, args: seen.append(args[0]))

    reference = {"prefix": torch.zeros(1, 16, 2, 2, 2), "parallel": torch.ones(1)} if prefix else {}
    velocity(tiny_ltx2("2.5"), change=watch, **reference)
    marked = (seen[1] != seen[0])[0].any(dim=1).nonzero().flatten()
    assert marked.tolist() == list(range(4 * prefix, 4 * prefix + 4))


@pytest.fixture(scope="module")
def split(tiny_ltx2, tmp_path_factory):
    return save_split_files(tmp_path_factory.mktemp("split"), stock_ltx2(tiny_ltx2("2.5")))


@CI
@torch.no_grad()
def test_25s_text_is_stock_diffusers_from_either_layout(tiny_ltx2, split):
    stock = stock_ltx2(tiny_ltx2("2.5"))
    text, audio_text, _ = stock.connectors(*stock.encode_prompt("a cat", None, False)[:2])
    assert main(["export", str(split), "pipeline", "--dtype=fp32"]) == 0
    again = diffusers.DiffusionPipeline.from_pretrained("pipeline")
    torch.testing.assert_close(
        again.connectors(*again.encode_prompt("a cat", None, False)[:2])[0], text
    )
    torch.testing.assert_close(lightricks_tensors(again), lightricks_tensors(stock), rtol=0, atol=0)
    for source in (tiny_ltx2("2.5"), split):
        family = videodit.compose(["model=ltx2", f"model.pretrained={source}"]).model
        found = family.load_text_encoder(FP32).encode("a cat")
        torch.testing.assert_close(found, {"text": text, "audio_text": audio_text})
    older = [f"model.pretrained={tiny_ltx2('2.5')}", f"model.text_encoder={tiny_ltx2('2.3')}"]
    with pytest.raises(videodit.UserError, match="its own Gemma 4"):
        videodit.compose(["model=ltx2", *older]).model.load_text_encoder(FP32)


@CI
def test_25_trains_is_quantized_samples_and_is_exported(tiny_ltx2, split):
    settings = ["model=ltx2", "model.variant=2.5", *SHORT, *QAT, "trainer.max_steps=2"]
    settings += [f"data.train={write_mixed(Path('clips'))}", "validation.steps=8"]
    train("folder", f"model.pretrained={tiny_ltx2('2.5')}", base=settings)
    train("files", f"model.pretrained={split}", base=settings)
    assert series("files") == pytest.approx(series("folder"), rel=1e-5)

    options = ["--effort=quick", "--samples=2", "--seeds=0", "--format=comfyui"]
    assert main(["quantize", "files", "packed", *options, "precision.layers=ffn"]) == 0
    assert videodit.load("packed").sample("a cat", steps=1).sound is not None
    assert "--transformer-path model.safetensors" in Path("packed/README.md").read_text()

    tensors, metadata = exported("folder", "precision=bf16")
    assert not any(name.startswith(("vae.", "vocoder.")) for name in tensors)
    assert json.loads(metadata["gemma_source_checkpoint"]) == {"gemma_version": "gemma4-12b-ltx-v1"}
    stated = json.loads(metadata["config"])["transformer"]
    assert (stated["ff_bias"], stated["use_keyframes_abs_pos_embedding"]) == (False, True)
