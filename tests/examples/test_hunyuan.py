"""The family in `examples/hunyuan`, which uses only what `videodit.extend` makes public."""

import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from diffusers import HunyuanVideo15Transformer3DModel
from torch._subclasses import FakeTensor

import videodit
from tests.support.fp4 import relative_error
from tests.support.layouts import LAYOUTS, assert_same_training
from tests.support.memory import measured_peak
from tests.support.runs import QAT, ROOT, SHORT, series, train
from tests.support.videos import write_clips
from videodit.cli.main import main
from videodit.config.overrides import config_dir_override
from videodit.core.errors import Unusable
from videodit.extend import Anatomy, ClipShape, Compute, HashedText
from videodit.planning.estimate import Workload, estimate
from videodit.planning.flops import forward_flops
from videodit.quant import NVFP4QAT, Dense, NVFP4AttentionQAT

CI = pytest.mark.ci
EXAMPLE = ROOT / "examples/hunyuan"
SMALL = [
    config_dir_override(EXAMPLE), "model=hunyuan", *SHORT, "model.layers=2", "model.heads=2",
    "model.head_dim=16", "data.global_batch_size=2", "precision.compute_dtype=fp32",
    "trainer.max_steps=3", "checkpoint.every=0",
]  # fmt: skip
UNSAVED = "callbacks.export=null"
ATTENTION = [*QAT, "precision=nvfp4_attn_qat"]
CAPTIONS = ['A sign that says "open" swings in the wind', "A fox", ""]


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Their captions differ in length, and one has quoted text."""
    folder = write_clips(tmp_path_factory.mktemp("clips"), 4)
    for file, caption in zip(sorted(Path(folder).glob("*.txt")), CAPTIONS[:2], strict=False):
        file.write_text(caption)
    return f"data.train={folder}"


@pytest.fixture
def family():
    return videodit.compose(SMALL).model


@pytest.fixture
def stock(family):
    return HunyuanVideo15Transformer3DModel.from_config(family.transformer_config())


def ours(family, stock, recipe):
    model = family.build("transformer")
    model.load_state_dict(stock.state_dict(), assign=True)
    anatomy = Anatomy(family.layer_sets, family.blocks(model), family.self_attention)
    recipe.prepare(model, anatomy)
    return model


def inputs(family):
    encoder = family.load_text_encoder(Compute(torch.device("cpu"), torch.float32))
    texts = [encoder.encode(caption) for caption in CAPTIONS]
    conditions = {name: torch.cat([text[name] for text in texts]) for name in texts[0]}
    return {"video": torch.randn(3, 160, 2, 3, 4)}, torch.rand(3), conditions


def test_the_velocity_is_that_of_stock_diffusers(family, stock):
    latents, sigma, text = inputs(family)
    expected = stock(  # as HunyuanVideo15Pipeline calls it
        torch.cat([latents["video"], torch.zeros(3, 161, 2, 3, 4)], dim=1),
        1000 * sigma,
        text["text"],
        text["text_mask"].float(),
        encoder_hidden_states_2=text["glyphs"],
        encoder_attention_mask_2=text["glyph_mask"].float(),
        image_embeds=torch.zeros(3, 729, 8),
    ).sample
    found = family.velocity(ours(family, stock, Dense()), latents, sigma, text)["video"]
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "recipe", [Dense(), NVFP4QAT(), NVFP4AttentionQAT()], ids=lambda r: r.label
)
def test_more_padding_of_any_content_does_not_change_the_velocity(family, stock, recipe):
    model, (latents, sigma, text) = ours(family, stock, recipe), inputs(family)
    padded = text | {
        "glyphs": torch.cat([100 * torch.randn(3, 21, 8), text["glyphs"]], dim=1),
        "glyph_mask": torch.cat([torch.zeros(3, 21).bool(), text["glyph_mask"]], dim=1),
        "text": text["text"].where(text["text_mask"][..., None], 100.0),
    }
    unmasked = padded | {"glyph_mask": torch.ones(3, 33).bool()}
    plain, found, changed = (
        family.velocity(model, latents, sigma, each)["video"] for each in (text, padded, unmasked)
    )
    assert relative_error(found, plain) < 1e-5 < 1e-3 < relative_error(changed, plain)


def test_the_idle_part_is_exactly_what_cannot_affect_the_velocity(family, stock):
    family.velocity(stock, *inputs(family))["video"].sum().backward()
    unused = {name for name, p in stock.named_parameters() if p.grad is None or not p.grad.any()}
    names = dict(stock.named_parameters())
    assert unused == {name for name in names if re.search(family.idle_part(), name)}


def test_the_flops_are_counted_though_the_family_states_none(family):
    shape = ClipShape(5, 48, 64, 24)
    latents, _, text = inputs(family)
    batch = SimpleNamespace(shape=shape, latents=latents, conditions=text)
    layers, width, tokens = 2, 2 * 16, 2 * 3 * 4 + 16 + 12 + 1  # video, text, glyphs, an image
    attention = 4 * layers * tokens**2 * width
    linears = 2 * layers * tokens * 12 * width**2  # 4 in attention, and 8 in the feed-forward
    modulations = 2 * layers * 2 * 6 * width**2
    assert forward_flops(family, batch) == (linears + modulations + attention, attention)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param([], id="dense", marks=CI),
        pytest.param(QAT, id="nvfp4_qat", marks=CI),
        pytest.param(ATTENTION, id="nvfp4_attn_qat"),
        pytest.param(
            [*ATTENTION, "trainer.activation_checkpointing=attention"], id="kept", marks=CI
        ),
        pytest.param([*ATTENTION, "precision.compute_dtype=bf16"], id="bf16", marks=CI),
    ],
)
def test_it_learns_synthetic_samples(settings):
    synthetic = ["data=synthetic", "data.synthetic=2", "trainer.max_steps=12", "optim.lr=1e-2"]
    losses = list(series(train("run", *synthetic, UNSAVED, *settings, base=SMALL).dir).values())
    assert max(losses[-3:]) < losses[0]


@pytest.mark.parametrize(
    "settings", [[], pytest.param([*LAYOUTS["ring"]], marks=CI)], ids=["single", "ring"]
)
def test_it_can_be_planned(settings, capsys):
    assert main(["plan", *SMALL, *(settings or ATTENTION), "validation.every=3"]) == 0
    assert "training" in capsys.readouterr().out


@CI
def test_the_plan_is_within_a_tenth_of_what_the_allocator_holds(tmp_path):
    settings = [*SMALL, UNSAVED, "data=synthetic", "data.synthetic=2", "model.head_dim=64"]
    settings += ["data.height=256", "data.width=256", "data.batch_size=2", "trainer.max_steps=2"]
    peak = estimate(*Workload.of(videodit.compose(settings))).phases["training"]
    assert peak.device + peak.host == pytest.approx(
        measured_peak(tmp_path / "run", settings), rel=0.1
    )


def test_encoded_tars_train_as_the_clips_do_with_caption_dropout_and_guidance(
    family, clips, monkeypatch
):
    settings = [*SMALL, UNSAVED, "data.batch_size=2", "data.caption_dropout=0.5"]
    settings += ["validation.every=3", "validation.guidance=3", "validation.loss_clips=0"]
    settings += ["validation.clips=1"]
    assert main(["encode", *settings, clips, "--out=encoded"]) == 0
    seen, velocity = [], type(family).velocity

    def watched(self, model, latents, sigma, conditions):
        if not isinstance(sigma, FakeTensor):  # as in the one pass that counts the FLOPs
            seen.append(conditions)
        return velocity(self, model, latents, sigma, conditions)

    monkeypatch.setattr(type(family), "velocity", watched)
    train("direct", clips, base=settings)
    passes = len(seen)
    monkeypatch.setattr(type(family), "load_text_encoder", None)
    train("cached", "data.train=encoded", base=settings)

    assert series("cached") == series("direct")
    torch.testing.assert_close(seen[passes:], seen[:passes], rtol=0, atol=0)
    assert {each[mask].dtype for each in seen for mask in ("text_mask", "glyph_mask")} == {
        torch.bool
    }
    # A dropped caption, and the negative prompt, bring their own mask.
    assert all(each["text_mask"].equal(each["text"].any(dim=-1)) for each in seen)
    assert {1, 3} <= {int(n) for each in seen for n in each["text_mask"].sum(dim=1)}


def test_a_text_encoder_that_omits_a_declared_tensor_is_named_in_the_error(family, monkeypatch):
    monkeypatch.setattr(type(family), "load_text_encoder", lambda _, c: HashedText(c.device))
    with pytest.raises(videodit.UserError, match=r"declares text_mask of shape \[1, 16\]"):
        train("run", base=SMALL)


@CI
def test_a_lora_run_exports_a_merged_model_that_stock_diffusers_loads(family, clips):
    run = train("run", clips, "adapter=lora", "adapter.rank=2", "optim.lr=1e-2", base=SMALL).dir
    loaded = HunyuanVideo15Transformer3DModel.from_pretrained(run / "export/transformer")
    before, after = (
        dict(family.initial_weights("transformer", videodit.compose(SMALL).seed)),
        loaded.state_dict(),
    )
    adapted = "transformer_blocks.0.attn.add_k_proj.weight"
    assert torch.linalg.matrix_rank(after[adapted] - before[adapted], atol=1e-6) == 2
    frozen = "transformer_blocks.0.norm1.linear.weight"
    assert after[frozen].equal(before[frozen])


@CI
def test_a_packed_export_samples_what_its_run_does(clips):
    static = ["precision.activation_scale=static", "precision.static_start=2"]
    run = train("run", clips, *ATTENTION, *static, "optim.lr=1e-2", base=SMALL).dir
    assert main(["export", str(run), "packed", "--format=nvfp4"]) == 0
    packed, dense = videodit.load("packed"), videodit.load(run)
    found = packed.sample(CAPTIONS[0]).pixels
    assert (found.float() - dense.sample(CAPTIONS[0]).pixels).abs().mean() < 1
    assert not found.equal(packed.sample(CAPTIONS[1]).pixels)


@pytest.mark.long
@pytest.mark.parametrize(
    ("layout", "precision", "tolerance"),
    [("ddp", [], 1e-4), ("ring", [], 1e-4), ("ulysses", [], 1e-4), ("ulysses", ATTENTION, 1e-2)],
    ids=["ddp", "ring", "ulysses", "ulysses-fp4"],
)
def test_two_ranks_train_as_one_process_does(clips, layout, precision, tolerance):
    """On 15 tokens, which two ranks do not divide."""
    settings = [*SMALL, *precision, clips, "data.frames=1", "data.height=48", "data.width=80"]
    settings += ["log.sample_keys=true", "validation.every=3", "validation.loss_clips=0"]
    train("one", base=settings)
    train("two", *LAYOUTS[layout], base=settings)
    assert_same_training("two", "one", tolerance)


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        (LAYOUTS["tensor"], "use strategy.ulysses or ring"),
        (["task=pairs"], "use task=t2v,"),
        ([*ATTENTION, *LAYOUTS["ring"]], "use strategy.ulysses in place of"),
        (["model.variant=nano", "model.pretrained=someone/model"], "remove model.pretrained"),
    ],
)
def test_what_it_cannot_do_is_refused_at_the_start(settings, fix):
    with pytest.raises(videodit.UserError, match=fix):
        videodit.compose([*SMALL, *settings])


@CI
def test_the_commands_of_its_readme_run(clips):
    Path("examples").symlink_to(EXAMPLE.parent)
    for line in re.findall(r"^videodit (.*)", (EXAMPLE / "README.md").read_text(), re.MULTILINE):
        words = shlex.split(line)
        if words[0] in ("plan", "train"):
            words += [*SMALL[2:], clips]
        assert main(words) == 0, line
    assert Path("runs/hunyuan.mp4").stat().st_size


def test_another_trainers_latents_are_refused_for_lacking_the_other_text(family):
    with pytest.raises(Unusable, match="also takes text_mask"):
        family.geometry().latents.clip_shape([160, 2, 2, 2], [16, 64], 24)
