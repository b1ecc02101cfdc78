import json
import shutil
from collections import Counter
from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils
from safetensors.torch import save_file

import videodit
from tests.support.ltx2 import (
    LATER,
    SHORT,
    lightricks_name,
    lightricks_tensors,
    save_single_file,
    stock_ltx2,
)
from tests.support.models import FP32, denoiser, first_clips
from tests.support.pipelines import edit_json
from tests.support.sounds import write_mixed
from videodit import UserError
from videodit.assembly import meta_model
from videodit.models import parts, repository
from videodit.models.encoders import Encoders
from videodit.models.ltx2 import state_dict_adapter


def full_size(*overrides):
    config = videodit.compose(["model=ltx2", "model.variant=19b", *overrides])
    return meta_model(config.model, config.precision, "transformer", config.trainable)


def count(parameters):
    return sum(parameter.numel() for parameter in parameters)


def test_the_19b_model_has_its_parameters_and_its_layer_sets():
    model, deployed = full_size("precision=nvfp4_qat")
    assert count(model.parameters()) == 18_876_174_592
    assert all(parameter.is_meta for parameter in model.parameters())
    assert model.config.rope_type == "split"
    expected = ["ff.net.0.proj", "ff.net.2", *(f"attn1.to_{x}" for x in ("q", "k", "v", "out.0"))]
    expected += [f"{a}.to_{x}" for a in ("attn2", "audio_to_video_attn") for x in ("q", "out.0")]
    expected += ["video_to_audio_attn.to_k", "video_to_audio_attn.to_v"]
    assert Counter(name.split(".", 2)[2] for name in deployed) == dict.fromkeys(expected, 48)
    assert len(deployed) == 576
    assert len(full_size("precision=nvfp4_qat", "precision.layers=all")[1]) == 1344


@pytest.mark.ci
@pytest.mark.parametrize(
    ("overrides", "quantized", "idle"),
    [
        (["model.audio=false"], 384, 192),
        (["model.audio=false", "precision.layers=all", "model.variant=19b-distilled"], 480, 864),
        (["model.variant=2.3"], 576, 0),
        (["model.variant=2.3-distilled", "precision.layers=all"], 1344, 0),
    ],
)
def test_only_layers_in_use_are_quantized_and_trained(overrides, quantized, idle):
    model, prepared = full_size("precision=nvfp4_qat", *overrides)
    assert (len(prepared), len(prepared.idle)) == (quantized, idle)
    trained = count(p for p in model.parameters() if p.requires_grad)
    assert trained == (13_041_520_768 if idle else count(model.parameters()))


def test_the_tests_lightricks_names_are_those_that_diffusers_converts(tiny_ltx2):
    stock = stock_ltx2(tiny_ltx2("2.0"))
    for part in ("transformer", "vae", "audio_vae"):
        convert = getattr(single_file_utils, f"convert_ltx2_{part}_to_diffusers")
        found = convert(lightricks_tensors(stock, [part]))
        torch.testing.assert_close(found, dict(getattr(stock, part).state_dict()))


def everything(*overrides):
    """What each of the pipeline's parts computes."""
    overrides = [
        "model=ltx2",
        *SHORT,
        f"data.train={write_mixed(Path('clips'), [300])}",
        *overrides,
    ]
    ((_, clip),), model = first_clips(1, *overrides), denoiser(*overrides)
    encoders = Encoders(model.family, FP32)
    with torch.no_grad():
        found = model("transformer", clip.latents, torch.tensor([0.5]), clip.conditions)
    return found, encoders.codec.decode(found["video"]), encoders.sound.decode(found["audio"])


@pytest.mark.parametrize("version", ["2.0", pytest.param("2.3", marks=pytest.mark.ci)])
def test_a_single_file_computes_what_the_folder_does(tiny_ltx2, version):
    folder = tiny_ltx2(version)
    file = save_single_file("ltx.safetensors", stock_ltx2(folder))
    torch.testing.assert_close(
        everything(f"model.pretrained={file}", f"model.text_encoder={folder}"),
        everything(f"model.pretrained={folder}"),
    )


@pytest.mark.ci
def test_a_swapped_single_file_brings_its_connectors_and_keeps_its_vaes_id(tiny_ltx2):
    folder, stock = tiny_ltx2("2.0"), stock_ltx2(tiny_ltx2("2.0"))
    save_single_file("a.safetensors", stock)
    stock.connectors.text_proj_in.weight.data.add_(1)
    save_single_file("b.safetensors", stock)

    def ids(*overrides):
        return videodit.compose(["model=ltx2", *overrides]).model.encoder_ids()

    a, b = (ids(f"model.pretrained={x}.safetensors", f"model.text_encoder={folder}") for x in "ab")
    assert [a[part] == b[part] for part in ("codec", "sound", "text")] == [True, True, False]
    assert ids(f"model.pretrained={folder}", "model.transformer=b.safetensors")["text"] == b["text"]
    with pytest.raises(UserError, match="take both from one version"):
        ids(f"model.pretrained={folder}", f"model.transformer={tiny_ltx2('2.3')}")


@pytest.mark.ci
def test_the_distilled_preset_takes_one_file_and_gemma_from_the_hub(tiny_ltx2, monkeypatch):
    hub, asked = shutil.copytree(tiny_ltx2("2.0"), Path("hub").absolute()), set()
    save_single_file(hub / "ltx-2-19b-distilled.safetensors", stock_ltx2(hub))
    monkeypatch.setattr(repository, "_download", lambda *request: asked.add(request) or hub)
    family = videodit.compose(["model=ltx2", "model.variant=19b-distilled"]).model
    assert not asked
    with pytest.raises(UserError, match="now has num_layers=2"):
        family.initial_weights("transformer", 0)
    everything("model.variant=19b-distilled", "model.revision=main")
    assert {(name, pattern.partition("/")[0]) for name, _, pattern in asked} == {
        ("Lightricks/LTX-2", pattern)
        for pattern in ("*.json", "ltx-2-19b-distilled.safetensors", "text_encoder")
    }


@pytest.mark.ci
@pytest.mark.parametrize("later", [False, True])
def test_the_real_sizes_are_worked_out_from_a_single_file(monkeypatch, later):
    """The sizes are those of diffusers' conversion script."""
    vae = {"decoder_causal": False, "spatial_compression_ratio": 32}
    connectors, transformer = {"rope_type": "split"}, {"rope_type": "split"}
    vocoder = diffusers.pipelines.ltx2.LTX2Vocoder
    if later:
        vae |= LATER["vae"] | {"decoder_block_out_channels": (256, 512, 512, 1024)}
        vae |= dict.fromkeys(["layers_per_block", "decoder_layers_per_block"], (4, 6, 4, 2, 2))
        vae |= {"block_out_channels": (256, 512, 1024, 1024)}
        connectors |= LATER["connectors"] | {"video_hidden_dim": 4096, "audio_hidden_dim": 2048}
        for branch, width in [("video", 128), ("audio", 64)]:
            sizes = {"num_attention_heads": 32, "attention_head_dim": width, "num_layers": 8}
            connectors |= {f"{branch}_connector_{key}": size for key, size in sizes.items()}
        transformer |= LATER["transformer"]
        vocoder = diffusers.pipelines.ltx2.LTX2VocoderWithBWE
    with torch.device("meta"):
        models = {
            "transformer": diffusers.LTX2VideoTransformer3DModel(**transformer),
            "connectors": diffusers.LTX2TextConnectors(**connectors),
            "vae": diffusers.AutoencoderKLLTX2Video(**vae, temporal_compression_ratio=8),
            "audio_vae": diffusers.AutoencoderKLLTX2Audio(),
            "vocoder": vocoder(),
        }
    shapes = {
        lightricks_name(part, name): tuple(tensor.shape)
        for part, model in models.items()
        for name, tensor in model.state_dict().items()
    }
    save_file({}, "ltx.safetensors")
    monkeypatch.setattr(
        parts, "read_shapes", lambda _, wanted: {n: s for n, s in shapes.items() if wanted(n)}
    )
    file = repository.Repository("", "ltx.safetensors")
    for part, model in models.items():
        found = state_dict_adapter.PARTS[part](file, "").config()
        with torch.device("meta"):
            found, expected = (
                json.loads(each.to_json_string())
                for each in (type(model).from_config(found), model)
            )
        unused = () if later else ("video_hidden_dim", "audio_hidden_dim")
        differing = [key for key in expected if found[key] != expected[key] and key not in unused]
        assert [key for key in differing if key[0] != "_"] == [], part


@pytest.mark.ci
def test_configs_without_the_three_keys_get_the_checkpoints_values(tiny_ltx2):
    folder = shutil.copytree(tiny_ltx2("2.0"), Path("bare"))
    keys = {"transformer": "rope_type", "connectors": "rope_type", "vae": "decoder_causal"}
    for part, key in keys.items():
        config = json.loads((file := folder / part / "config.json").read_text())
        file.write_text(json.dumps({name: v for name, v in config.items() if name != key}))
    expected = everything(f"model.pretrained={tiny_ltx2('2.0')}")
    torch.testing.assert_close(everything("model.pretrained=bare"), expected)
    edit_json(folder / "transformer" / "config.json", rope_type="interleaved")
    with pytest.raises(UserError, match="has rope_type=interleaved"):
        videodit.compose(["model=ltx2", "model.pretrained=bare"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.frames=13", "data.frames=13 does not fit LTX-2, which needs 8n+1: use 9 or 17"),
        ("model.variant=19b data.height=720", "needs a multiple of 32: use 704 or 736"),
        ("model.variant=19b data.width=32", "no less than 64: use 64"),
        ("task=vace", "was not built for task=vace: use task=t2v or i2v or pairs"),
        ("model.audio=maybe", "should be auto, true or false"),
        ("model.audio=false validation.audio_guidance=3", "is for a run with sound"),
        ("model.variant=19b model.layers=2", "model.layers comes from the pretrained model"),
        ("model.variant=distilled", "needs model.pretrained"),
        ("model.pretrained=WAN", "holds a WanTransformer3DModel"),
        ("model.pretrained=other.safetensors", "holds no LTX-2 transformer"),
        ("model.pretrained=models/absent.safetensors", "does not exist"),
        ("validation.sigmas=[1,0.5]", "should be one for each of the 16 steps"),
        ("validation.shift=token", "or `tokens`"),
        ("model=wan task.first_frame=0.1", "is for a model that takes a clean frame"),
    ],
)
def test_mistakes_are_explained(tiny_wan, overrides, message):
    save_file({"x": torch.zeros(1)}, "other.safetensors")
    with pytest.raises(UserError) as raised:
        videodit.compose(["model=ltx2", *overrides.replace("WAN", str(tiny_wan)).split()])
    assert message in str(raised.value)
