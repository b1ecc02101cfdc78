"""Experts, freezing, dropout, loss weights and the validation loss, each in a short run."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.models import denoiser, first_clips
from tests.support.runs import (
    QAT,
    SMALL,
    exported_weights,
    listing,
    series,
    train,
)
from tests.support.videos import write_clips
from videodit.core.seeding import Slot, derive_seed
from videodit.methods import FlowMatching

TWO = "model.variant=nano-a14b"
FILE = "diffusion_pytorch_model.safetensors"


def test_the_idle_expert_takes_no_optimizer_or_ema_step():
    settings = ["trainer.max_steps=8", "checkpoint.every=1", "checkpoint.keep=0", "ema.decay=0.5"]
    train("run", TWO, *settings, "method.shift=7")
    for expert, label in [("transformer", "high_noise"), ("transformer_2", "low_noise")]:
        active = series("run", f"train/loss/{label}").keys() - {1}
        assert 0 < len(active) < 7
        for part in (expert, f"{expert}.ema"):
            files = sorted(Path("run/checkpoints").glob(f"*/student/{part}.safetensors"))
            saved = [file.read_bytes() for file in files]
            assert {n + 1 for n in range(1, 8) if saved[n] != saved[n - 1]} == active
    state = load_file("run/checkpoints/step-000008/student/optimizer.safetensors")
    assert state["transformer_2.proj_out.bias.step"] == len(series("run", "train/loss/low_noise"))


def test_experts_train_one_at_a_time_and_the_second_run_samples_with_the_firsts():
    alone = "callbacks.export.whole_pipeline=false"
    train("high", TWO, "model.train_experts=high_noise", "optim.lr=0.02", alone)
    assert [name for name in listing("high/export") if "transformer" in name] == ["transformer"]
    second = [
        TWO,
        "model.train_experts=low_noise",
        "validation.every=3",
        "validation.timesteps=[900]",
    ]
    train("alone", *second)
    train("low", *second, "init_from=high", "checkpoint.keep=0")
    train("resumed", *second, "init_from=high", "resume=low/checkpoints/step-000002")
    assert "transformer_2" in listing("low/export")
    assert torch.equal(exported_weights("low/export"), exported_weights("high/export"))
    train("both", TWO, *second[2:], "init_from=low", "optim.lr=0")
    key = "val/loss/900"
    (high_loss,) = {
        loss for run in ("low", "resumed", "both") for loss in series(run, key).values()
    }
    assert high_loss < series("alone", key)[0]
    assert series("low", "val/loss") == series("low", "val/loss/438")


@pytest.mark.parametrize(
    ("settings", "trains"),
    [
        ("optim.freeze=^blocks", lambda name: not name.startswith("blocks")),
        ("task=vace task.trains=branch", lambda name: name.startswith("vace_")),
    ],
)
def test_what_is_frozen_stays_as_it_was(settings, trains):
    *task, _ = settings.split()
    train("start", *task)
    train("run", *settings.split(), "init_from=start", "ema.decay=0.5")
    before, after = (load_file(f"{run}/export/transformer/{FILE}") for run in ("start", "run"))
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert moved == set(filter(trains, before))


@pytest.mark.parametrize("dropout", ["model.attention_dropout=0.3", "model.ffn_dropout=0.3"])
def test_dropout_is_the_same_under_recomputation_and_off_in_validation(dropout):
    train("start", "optim.lr=0.02")
    base = [*SMALL, *QAT, "init_from=start", "validation.every=4", "validation.loss_clips=1"]
    train("plain", base=base)
    train("kept", dropout, base=base)
    train(
        "recomputed",
        dropout,
        "trainer.activation_checkpointing=full",
        "validation.every=0",
        base=base,
    )
    assert series("kept")[1] != series("plain")[1]
    assert series("kept", "val/loss")[0] == series("plain", "val/loss")[0]
    assert torch.equal(exported_weights("recomputed/export"), exported_weights("kept/export"))


def test_caption_dropout_gives_those_slots_the_empty_caption(tmp_path):
    train("start", "optim.lr=0.02")
    clips = write_clips(tmp_path / "clips", 1)
    base = [*SMALL, f"data.train={clips}", "init_from=start", "optim.lr=0", "trainer.max_steps=12"]
    train("captioned", base=base)
    train("half", "data.caption_dropout=0.5", base=base)
    next(clips.glob("*.txt")).write_text("")
    train("empty", "data.allow_empty_captions=true", base=base)
    dropped = [step for step, loss in series("half").items() if loss != series("captioned")[step]]
    assert 3 <= len(dropped) <= 9
    assert all(series("half")[step] == series("empty")[step] for step in dropped)


def test_a_weighted_loss_at_batch_one_is_the_plain_one_times_its_sigmas_weight():
    train("plain", "optim.lr=0")
    train("weighted", "optim.lr=0", "method.weighting=midpoint")
    method = FlowMatching(shift=3, timesteps="uniform")
    for step, loss in series("weighted").items():
        sigma = torch.tensor(method.sigma(Slot(0, step, 0).uniform("sigma")))
        weight = ((-2 * (sigma - 0.5) ** 2).exp() - 0.60653) / 0.21886
        assert loss == pytest.approx(series("plain")[step] * weight.item(), rel=1e-3)


def test_the_validation_loss_is_the_held_out_mean_at_each_fixed_timestep(tmp_path):
    base = [
        *SMALL,
        "precision=fp32",
        f"data.val={write_clips(tmp_path / 'val', 3)}",
        "validation.every=6",
    ]
    found = train("run", "optim.lr=0.02", base=base).metrics
    model, errors = denoiser(*base, "init_from=run"), []
    for number, (_, clip) in enumerate(first_clips(3, *base)):
        clean, source = clip.latents["video"], Slot(derive_seed(0, number), 0, 250)
        noise = torch.randn(clean.shape, generator=source.generator("video noise"))
        noisy = {"video": 0.75 * clean + 0.25 * noise}
        velocity = model("transformer", noisy, torch.tensor([0.25]), clip.conditions)["video"]
        errors.append((velocity - noise + clean).square().mean().item())
    assert found["val/loss/250"] == pytest.approx(sum(errors) / 3, rel=1e-5)
    assert found["val/loss"] == pytest.approx(
        sum(found[f"val/loss/{125 * n}"] for n in range(1, 8)) / 7
    )
