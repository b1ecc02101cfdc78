import shutil

import huggingface_hub
import pytest
import torch
from diffusers.loaders import single_file_utils
from safetensors.torch import save_file

import videodit
from tests.support.models import FP32, denoiser
from tests.support.original import original_transformer, original_vae, save_original
from tests.support.pipelines import edit_json, stock_pipeline
from tests.support.runs import train
from videodit import UserError
from videodit.assembly import meta_model
from videodit.config.targets import CONFIG_DIR
from videodit.models.encoders import Encoders

# Its task, parameters in each expert, experts, tokens in a clip, and quantized linears.
VARIANTS = {
    "t2v-1.3b": ("t2v", 1_418_996_800, 1, 32_760, 300),
    "t2v-14b": ("t2v", 14_288_491_584, 1, 75_600, 400),
    "i2v-14b-480p": ("i2v", 16_394_878_784, 1, 32_760, 480),
    "i2v-14b-720p": ("i2v", 16_394_878_784, 1, 75_600, 480),
    "flf2v-14b": ("flf2v", 16_395_536_704, 1, 75_600, 480),
    "vace-1.3b": ("vace", 2_153_972_032, 1, 32_760, 466),
    "vace-14b": ("vace", 17_337_592_896, 1, 75_600, 489),
    "t2v-a14b": ("t2v", 14_288_491_584, 2, 75_600, 400),
    "i2v-a14b": ("i2v", 14_288_901_184, 2, 75_600, 400),
    "ti2v-5b": ("i2v", 4_999_787_712, 1, 27_280, 300),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_on_the_meta_device(variant):
    task, parameters, experts, tokens, quantized = VARIANTS[variant]
    config = videodit.compose([f"model.variant={variant}", f"task={task}", "precision=nvfp4_qat"])
    *_, last = config.model.experts()
    model, prepared = meta_model(config.model, config.precision, last)
    assert sum(p.numel() for p in model.parameters() if p.is_meta) == parameters
    assert (len(config.model.experts()), len(prepared)) == (experts, quantized)
    assert torch.Size(config.model.geometry().grid(config.data.shape)).numel() == tokens
    by_id = videodit.compose([f"model.pretrained={config.model.pretrained}", f"task={task}"])
    assert by_id.model.variant == variant


@pytest.mark.parametrize(
    ("overrides", "trainable"),
    [
        ("model.variant=t2v-1.3b adapter=lora", 43_745_280),
        ("model.variant=ti2v-5b adapter=lora", 80_609_280),
        ("model.variant=vace-1.3b task=vace", 734_975_232),
    ],
)
def test_how_many_parameters_train(overrides, trainable):
    config = videodit.compose(overrides.split())
    model, _ = meta_model(config.model, config.precision, "transformer", config.trainable)
    assert sum(p.numel() for p in model.parameters() if p.requires_grad) == trainable


def test_wan_2_2s_experts_meet_at_their_own_boundaries():
    for variant, task, boundary in [("t2v-a14b", "t2v", 0.875), ("i2v-a14b", "i2v", 0.9)]:
        experts = videodit.compose([f"model.variant={variant}", f"task={task}"]).model.experts()
        assert experts == {"transformer": (boundary, 1), "transformer_2": (0, boundary)}


def test_guidance_that_is_set_holds_for_both_experts():
    default, off = (
        videodit.compose(["model.variant=t2v-a14b", *o]).validation
        for o in ([], ["validation.guidance=1"])
    )
    assert (default.guidance, default.guidance_2, off.is_guided) == (4, 3, False)


def shipped_choices():
    for file in sorted(CONFIG_DIR.glob("*/*.yaml")):
        yield [f"{file.parent.name}={file.stem}"]
    for file in sorted(CONFIG_DIR.glob("model/wan/nano*.yaml")):
        yield [f"model.variant={file.stem}"]
    for file in sorted(CONFIG_DIR.glob("model/ltx2/[0-9]*.yaml")):
        yield [f"model.variant={file.stem}", "model=ltx2"]


@pytest.mark.parametrize("choice", list(shipped_choices()), ids=lambda choice: choice[0])
def test_every_shipped_config_composes(choice):
    assert videodit.compose(choice).trainer.max_steps > 0


def test_each_variant_has_a_recipe():
    configs = [
        videodit.compose([f"experiment={f.stem}"]) for f in CONFIG_DIR.glob("experiment/wan*")
    ]
    found = {(config.model.variant, config.task.label): config.data.shape for config in configs}
    assert found.keys() >= {(variant, row[0]) for variant, row in VARIANTS.items()}
    assert str(found["i2v-a14b", "i2v"]).startswith("81x720x1280")


def test_the_tests_original_names_are_those_that_diffusers_converts(tiny):
    stock = stock_pipeline(tiny("i2v"), "i2v")
    for convert, original, model in [
        (
            single_file_utils.convert_wan_transformer_to_diffusers,
            original_transformer,
            stock.transformer,
        ),
        (single_file_utils.convert_wan_vae_to_diffusers, original_vae, stock.vae),
    ]:
        torch.testing.assert_close(convert(original(model)), model.state_dict())


@pytest.mark.parametrize(
    ("kind", "task"), [("flf2v", "flf2v"), ("vace", "vace"), ("i2v-a14b", "i2v"), ("ti2v", "i2v")]
)
def test_the_original_layout_loads_as_diffusers_does(tiny, tmp_path, kind, task):
    original = save_original(stock_pipeline(tiny(kind), kind), tiny(kind), tmp_path / "original")
    ours, theirs = (
        denoiser(f"model.pretrained={f}", f"task={task}") for f in (original, tiny(kind))
    )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert (ours.windows, ours.family.inputs()) == (theirs.windows, theirs.family.inputs())
    assert ours.transformer.config.num_attention_heads == 2
    video, image = torch.rand(1, 3, 5, 32, 32), torch.randint(256, (32, 48, 3), dtype=torch.uint8)

    def outputs(encoders):
        latents = encoders.codec.encode(video)
        found = [latents, encoders.codec.decode(latents), encoders.text.encode("a bike")]
        return [*found, encoders.image.encode(image)] if encoders.inputs.images else found

    torch.testing.assert_close(*(outputs(Encoders(d.family, FP32)) for d in (ours, theirs)))


def test_comfyuis_single_files_replace_a_pipelines_parts(tiny):
    stock, state = stock_pipeline(tiny("t2v-a14b"), "t2v-a14b"), {"scaled_fp8": torch.zeros(2)}
    for name, tensor in original_transformer(stock.transformer_2).items():
        if name.endswith("ffn.0.weight"):
            scale = tensor.abs().max() / 448
            state[f"model.diffusion_model.{name[:-6]}scale_weight"] = scale
            tensor = (tensor / scale).to(torch.float8_e4m3fn)
        state[f"model.diffusion_model.{name}"] = tensor
    save_file(state, "wan.safetensors")
    save_file(original_vae(stock.vae), "vae.safetensors")
    text = {name: p.data for name, p in stock.text_encoder.named_parameters()}
    save_file(text | {"spiece_model": torch.zeros(9, dtype=torch.uint8)}, "umt5.safetensors")
    swaps = ["transformer=wan", "vae=vae", "text_encoder=umt5"]
    ours = denoiser(f"model.pretrained={tiny('t2v')}", *(f"model.{s}.safetensors" for s in swaps))
    found, expected = ours.transformer.state_dict(), stock.transformer_2.state_dict()
    torch.testing.assert_close(found, expected, rtol=1 / 16, atol=1e-5)
    assert torch.equal(found["proj_out.weight"], expected["proj_out.weight"])
    assert ours.transformer.config.num_attention_heads == 2  # the pipeline's, at the same width
    encoders, video = Encoders(ours.family, FP32), torch.rand(1, 3, 1, 16, 16)
    theirs = Encoders(videodit.compose([f"model.pretrained={tiny('t2v-a14b')}"]).model, FP32)
    assert torch.equal(encoders.codec.encode(video), theirs.codec.encode(video))
    torch.testing.assert_close(encoders.text.encode("a"), theirs.text.encode("a"))


def test_one_experts_run_is_swapped_into_the_next(tiny):
    base = [
        f"model.pretrained={tiny('t2v-a14b')}", "data.frames=1", "data.height=16", "data.width=16",
        "trainer.max_steps=2", "validation.every=0", "data.demo_clips=1",
    ]  # fmt: skip
    train("low", "model.train_experts=low_noise", base=base)
    before, after = denoiser(*base), denoiser(*base, "model.transformer_2=low")
    torch.testing.assert_close(after.transformer.state_dict(), before.transformer.state_dict())
    assert not torch.equal(after.transformer_2.proj_out.bias, before.transformer_2.proj_out.bias)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def publish(name, folder, commit, branch="main"):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / (commit * 40))
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / branch).write_text(commit * 40)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return publish


def test_a_revision_is_pinned(tiny, hub):
    hub("tests/two-versions", tiny("t2v-a14b"), "a", "v1")
    hub("tests/two-versions", tiny("t2v"), "b")
    for revision, experts in [("null", 1), ("v1", 2), ("a" * 40, 2)]:
        ours = denoiser("model.pretrained=tests/two-versions", f"model.revision={revision}")
        assert len(ours.windows) == experts
    with pytest.raises(UserError, match=r"check the name, model\.revision"):
        videodit.compose(["model.pretrained=tests/two-versions", "model.revision=v9"])


def test_a_released_model_whose_config_has_changed_is_refused(tiny, hub):
    hub("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", tiny("t2v"), "c")
    with pytest.raises(UserError, match=r"now has attention_head_dim=16 .* model\.revision=main"):
        videodit.compose(["model.variant=t2v-1.3b"]).model.initial_weights("transformer", 0)
    assert len(denoiser("model.variant=t2v-1.3b", "model.revision=main").transformer.blocks) == 2


def test_from_scratch_starts_as_wans_own_code_does(tiny, tmp_path):
    folder = shutil.copytree(tiny("vace"), tmp_path / "wan")
    for file in (folder / "transformer").glob("*.safetensors"):
        file.unlink()
    edit_json(folder / "transformer" / "config.json", ffn_dim=512)
    settings = [f"model.pretrained={folder}", "task=vace", "model.from_scratch=true"]
    state = denoiser(*settings).transformer.state_dict()
    for name in ("proj_out.weight", "vace_blocks.0.proj_in.weight", "blocks.0.attn1.to_q.bias"):
        assert not state[name].any()
    xavier = state["blocks.1.ffn.net.2.weight"]
    assert xavier.abs().max() == pytest.approx((6 / (32 + 512)) ** 0.5, rel=0.01)
    assert state["condition_embedder.time_embedder.linear_1.weight"].std() == pytest.approx(
        0.02, rel=0.05
    )
    assert state["blocks.0.norm2.weight"].eq(1).all()
    assert not torch.equal(
        denoiser(*settings, "seed=1").transformer.blocks[1].ffn.net[2].weight, xavier
    )


class Payload:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.variant=i2v-14b-480p", "not built for task=t2v: use task=i2v,"),
        ("model.variant=t2v-1.3b task=vace", "use task=t2v or pairs"),
        ("model.variant=nano-ti2v task=flf2v", "not built for task=flf2v"),
        ("model.train_experts=low_noise", "is for a model with two experts"),
        ("validation.guidance_2=3", "is for a model with two experts"),
        ("model.variant=t2v-1.3b model.boundary=0.5", "is for a model with two experts"),
        ("task=flf2v data.frames=1", "makes videos"),
        (
            "task=pairs task.source_dropout=0 validation.guidance=2",
            "needs some task.source_dropout",
        ),
        ("model.variant=t2v-1.3b model.vae=TINY/transformer", "holds no Wan VAE"),
        ("model.variant=t2v-1.3b model.text_encoder=TINY", r"text width \(4096 and 32\)"),
        ("model.variant=t2v-a14b model.transformer_2=TINY", "has no transformer_2/ folder"),
        ("model.pretrained=PAIR model.transformer=x_low_noise", "give it as model.transformer_2"),
        ("model.from_scratch=true", "needs model.pretrained or a real model.variant"),
        ("model.pretrained=notes.safetensors", "give it as model.transformer"),
        ("model.variant=t2v-1.3b model.transformer=notes.safetensors", "holds no Wan transformer"),
        ("model.variant=t2v-1.3b model.transformer=models/gone.safetensors", "does not exist"),
        ("model.variant=t2v-1.3b model.vae=code.pth", "holds more than tensors"),
        ("model.variant=nano-a14b method.window=[0,0.8]", "leaves nothing of 0.875 to 1"),
    ],
)
def test_settings_that_do_not_fit_the_model_are_refused(tiny, tmp_path, overrides, message):
    overrides = overrides.replace("TINY", str(tiny("t2v"))).replace("PAIR", str(tiny("t2v-a14b")))
    (tmp_path / "x_low_noise").symlink_to(tiny("t2v") / "transformer")
    save_file({"notes": torch.ones(1)}, "notes.safetensors")
    torch.save({"weight": Payload()}, "code.pth")
    with pytest.raises(UserError, match=message):
        videodit.compose(overrides.split())
    assert not (tmp_path / "unpickled").exists()
