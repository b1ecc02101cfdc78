"""A file in the form of each trainer's writer changes the weights as that trainer meant."""

import json
from pathlib import Path

import pytest
import torch
from diffusers import WanPipeline
from safetensors.torch import load_file, save_file

import videodit
from tests.support.ltx2 import stock_ltx2
from tests.support.models import denoiser
from videodit import UserError
from videodit.cli.main import main

RANK, ALPHA = 4, 12.0
SHAPES = {"attn1.to_q": (32, 32), "attn2.to_out.0": (32, 32), "ffn.net.0.proj": (64, 32)}
DIFFUSERS = [f"blocks.1.{layer}" for layer in SHAPES]
ORIGINAL = ["blocks.1.self_attn.q", "blocks.1.cross_attn.o", "blocks.1.ffn.0"]
FASTVIDEO = ["blocks.1.to_q", "blocks.1.attn2.to_out", "blocks.1.ffn.fc_in"]
PEFT, KOHYA = ("lora_A.weight", "lora_B.weight"), ("lora_down.weight", "lora_up.weight")
CONFIG = {"r": RANK, "lora_alpha": ALPHA}
SMALL = {"frames": 1, "height": 64, "width": 64, "steps": 2}


def factors(shapes=SHAPES, seed=0):
    source = torch.Generator().manual_seed(seed)
    return [
        (torch.randn(RANK, inputs, generator=source), torch.randn(outputs, RANK, generator=source))
        for outputs, inputs in shapes.values()
    ]


def tensors(prefix, names, ends=PEFT, scalars=None, pairs=None, flat=False):
    found = {}
    for name, pair in zip(names, pairs or factors(), strict=True):
        layer = prefix + (name.replace(".", "_") if flat else name)
        found |= {f"{layer}.{end}": factor for end, factor in zip(ends, pair, strict=True)}
        found |= {f"{layer}.{key}": torch.tensor(value) for key, value in (scalars or {}).items()}
    return found


def saved(contents, name="style.safetensors", **metadata):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    save_file(
        contents, name, {k: v if isinstance(v, str) else json.dumps(v) for k, v in metadata.items()}
    )
    return name


def in_a_folder_of_peft():
    saved(tensors("diffusion_model.", ORIGINAL), "epoch2/adapter_model.safetensors")
    Path("epoch2/adapter_config.json").write_text(json.dumps(CONFIG))
    return "epoch2"


def in_a_folder_of_diffusers():
    layers = tensors("", DIFFUSERS)
    WanPipeline.save_lora_weights("out", layers, transformer_lora_adapter_metadata=dict(CONFIG))
    return "out"


WITH_ALPHA, WHOLE = {"alpha": ALPHA}, ALPHA / RANK
FORMS = {
    "musubi-tuner": (
        lambda: saved(
            tensors("lora_unet_", ORIGINAL, KOHYA, WITH_ALPHA, flat=True), ss_network_alpha="12"
        ),
        WHOLE,
    ),
    "musubi-tuner, converted, with alpha multiplied in": (
        lambda: saved(tensors("diffusion_model.", ORIGINAL), ss_network_alpha="12"),
        1,
    ),
    "kohya's keys without alpha tensors": (
        lambda: saved(tensors("lora_unet_", ORIGINAL, KOHYA, flat=True), ss_network_alpha="12.0"),
        WHOLE,
    ),
    "ai-toolkit": (lambda: saved(tensors("diffusion_model.", ORIGINAL)), 1),
    "diffusion-pipe": (in_a_folder_of_peft, WHOLE),
    "SimpleTuner": (in_a_folder_of_diffusers, WHOLE),
    "SimpleTuner, for ComfyUI": (
        lambda: saved(
            tensors("diffusion_model.", DIFFUSERS, scalars=WITH_ALPHA), lora_adapter_metadata=CONFIG
        ),
        WHOLE,
    ),
    "OneTrainer, for diffusers": (
        lambda: saved(tensors("transformer.", DIFFUSERS), ot_config=CONFIG),
        1,
    ),
    "OneTrainer, original": (lambda: saved(tensors("", ORIGINAL, scalars=WITH_ALPHA)), WHOLE),
    "OneTrainer, legacy": (
        lambda: saved(tensors("lora_transformer_", DIFFUSERS, KOHYA, WITH_ALPHA, flat=True)),
        WHOLE,
    ),
    "LyCORIS": (lambda: saved(tensors("lycoris_", DIFFUSERS, KOHYA, WITH_ALPHA, flat=True)), WHOLE),
    "finetrainers": (lambda: saved(tensors("transformer.", DIFFUSERS), lora_config=CONFIG), WHOLE),
    "FastVideo": (
        lambda: saved(
            tensors(
                "", FASTVIDEO, ("lora_A", "lora_B"), {"lora_alpha": [ALPHA], "lora_rank": [RANK]}
            )
        ),
        WHOLE,
    ),
}


def assert_changed(base, file, expert, layers, pairs, scale, *settings):
    before, after = (
        denoiser(*settings, f"model.pretrained={base}", f"adapter.merge={merged}").get_submodule(
            expert
        )
        for merged in ("[]", file)
    )
    expected = {name: p.detach() for name, p in before.named_parameters()}
    for layer, (down, up) in zip(layers, pairs, strict=True):
        expected[f"{layer}.weight"] += scale * up @ down
    torch.testing.assert_close(dict(after.named_parameters()), expected)


@pytest.mark.parametrize("trainer", FORMS)
def test_a_wan_lora_has_its_trainers_strength(tiny_wan, trainer):
    write, scale = FORMS[trainer]
    assert_changed(tiny_wan, write(), "transformer", DIFFUSERS, factors(), scale)


@pytest.mark.parametrize("has_config", [False, True])
def test_lightricks_trainer_states_alpha_only_in_its_runs_config(tiny_ltx2, has_config):
    layers, pairs = ["transformer_blocks.0.attn1.to_k"], factors({"": (64, 64)})
    file = "run/checkpoints/lora_weights_step_00250.safetensors"
    saved(tensors("diffusion_model.", layers, pairs=pairs), file)
    if has_config:
        Path("run/training_config.yaml").write_text(
            "lora: {rank: 4, alpha: 12}\nb: !!python/tuple [1]"
        )
    scale = WHOLE if has_config else 1
    assert_changed(tiny_ltx2("2.0"), file, "transformer", layers, pairs, scale, "model=ltx2")


@pytest.mark.parametrize(
    "prefixes",
    [
        ("diffusion_model.transformer_1.", "diffusion_model.transformer_2."),  # ai-toolkit
        ("transformer.", "transformer_2."),  # diffusers
        ("pipe.dit.", "pipe.dit2."),  # DiffSynth-Studio
    ],
)
def test_each_expert_gets_its_own_half_of_one_file(tiny, prefixes):
    pairs = factors(seed=1), factors(seed=2)
    high, low = (tensors(p, ORIGINAL, pairs=own) for p, own in zip(prefixes, pairs, strict=True))
    alphas = {"transformer.lora_alpha": 4, "transformer_2.lora_alpha": 8}
    file = saved(high | low, "low_noise.safetensors", lora_adapter_metadata=alphas)
    for scale, expert in enumerate(["transformer", "transformer_2"], start=1):
        assert_changed(tiny("t2v-a14b"), file, expert, DIFFUSERS, pairs[scale - 1], scale)
    with pytest.raises(UserError, match="is for two experts"):
        videodit.load(tiny("t2v"), lora=[file])


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        ("blocks.1.attn1.to_q.lora_magnitude_vector", "is a DoRA"),
        ("lycoris_blocks_1_attn1_to_q.lokr_w1", "is a LoKr"),
        (
            "text_encoder.encoder.block.0.layer.0.SelfAttention.q.diff",
            "lacks, such as text_encoder",
        ),
        ("blocks.1.cross_attn.k_img.diff", r"lacks, such as blocks\.1\.cross_attn\.k_img"),
    ],
)
def test_a_lora_that_cannot_be_applied_whole_is_refused_by_name(tiny_wan, key, reason):
    file = saved(tensors("", ORIGINAL) | {key: torch.ones(32, 32)})
    with pytest.raises(UserError, match=reason):
        videodit.load(tiny_wan, lora=[file])
    if "lacks" in reason:
        assert videodit.load(tiny_wan, lora=[{"path": file, "any_base": True}]).denoiser


def test_sampling_applies_the_part_for_ltx2s_connectors_and_all_else_refuses_it(tiny_ltx2, capsys):
    base, shapes = tiny_ltx2("2.0"), {"a": (64, 64), "b": (32, 96)}
    layers = [
        "diffusion_model.transformer_blocks.0.attn1.to_q",
        "text_embedding_projection.aggregate_embed",
    ]
    file, stock = saved(tensors("", layers, pairs=factors(shapes))), stock_ltx2(base)
    stock.load_lora_weights(file)
    with torch.no_grad():
        expected, _, _ = stock.connectors(*stock.encode_prompt("a fox", None, False)[:2])
    exact = ["precision.compute_dtype=fp32"]
    found = videodit.load(base, exact, lora=[file])._encoder.embed("a fox")["text"]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(found, videodit.load(base)._encoder.embed("a fox")["text"], atol=0.01)
    for command in (
        ["export", base, "out", "--lora", file],
        ["quantize", base, "out", "--lora", file],
    ):
        assert main(list(map(str, command))) == 2
        assert "text encoder's text_proj_in" in capsys.readouterr().err


def test_each_part_of_an_all_in_one_checkpoint_opens(tiny_wan):
    assert (
        main(["export", str(tiny_wan), "plain.safetensors", "--format=comfyui", "--dtype=fp32"])
        == 0
    )
    parts = {
        "model.diffusion_model.": ["plain.safetensors"],
        "vae.": (tiny_wan / "vae").glob("*.safetensors"),
        "text_encoders.umt5xxl.transformer.": (tiny_wan / "text_encoder").glob("*.safetensors"),
    }
    whole = {p + k: t for p, files in parts.items() for f in files for k, t in load_file(f).items()}
    file = saved(whole | {"text_encoders.spiece_model": torch.zeros(9, dtype=torch.uint8)})
    swaps = [f"model.{part}={file}" for part in ("transformer", "vae", "text_encoder")]
    found, expected = (videodit.load(tiny_wan, each).sample("a", **SMALL) for each in (swaps, []))
    assert found.pixels.equal(expected.pixels)
