import random
from argparse import Namespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import Dinov2Config, Dinov2Model, T5Config, T5Model

from studies import (
    lora_losses,
    paired_rounding,
    pretrained_calibration,
    qat_recovery,
    video_calibration,
)
from tests.support.runs import SMALL, exported_weights, series, train

pytestmark = pytest.mark.ci

VARIANT = ["precision.start=3", "precision.damping=50"]


def test_the_recovery_study_scores_what_plain_runs_would(tmp_path, monkeypatch):
    """Its QAT run goes on from the dense one's checkpoint, here one step before quantizing."""
    monkeypatch.setattr(qat_recovery, "NOISE_SEEDS", [0])
    monkeypatch.setattr(qat_recovery, "FORK_POINTS", 3)
    scores = qat_recovery.measure(tmp_path / "study", SMALL, VARIANT)
    plain = train("qat", "precision=nvfp4_qat", *VARIANT, "validation.every=6")
    dense = train("dense", "validation.every=6")
    assert scores["qat"] == plain.metrics["val/ms_ssim"]
    assert scores["dense"] == dense.metrics["val/ms_ssim"] != scores["ptq"]
    (fork,) = (run for run in (tmp_path / "study").iterdir() if 1 not in series(run))
    assert torch.equal(exported_weights(fork / "export"), exported_weights("qat/export"))


def test_the_lora_study_finds_that_an_untrained_lora_keeps_every_caption(tmp_path):
    base = qat_recovery.train(tmp_path, SMALL)
    idle = ["adapter=lora", f"init_from={base}", "optim.lr=1e-12", "data.trigger=ohwx"]
    new, *kept = lora_losses.measure(base, tuned := qat_recovery.train(tmp_path, [*SMALL, *idle]))
    assert new < 0.5 and kept == pytest.approx([1, 1], abs=1e-3)
    assert abs(lora_losses.built_in_guidance(tuned)) < 0.1


def test_the_pretrained_study_leaves_the_dense_model_as_the_yardstick():
    torch.manual_seed(0)
    model = Dinov2Model(Dinov2Config(hidden_size=32, num_hidden_layers=1, num_attention_heads=2))
    before = [parameter.clone() for parameter in model.parameters()]
    pictures = torch.randn(72, 3, 56, 56)
    subject = pretrained_calibration.Subject(
        model, r"^encoder\.layer\.", pictures[:64], {"new": pictures[64:]}
    )
    ways = pretrained_calibration.measure(subject, ["quick"], qat_steps=2, lr=0)
    errors = {way: found["new"] for way, found in ways.items()}
    assert 0 < errors["FP8"] < errors["quick"] < errors["rounded"] == errors["QAT alone"]
    assert errors["quick, then QAT"] == errors["quick"]
    assert all(map(torch.equal, model.parameters(), before))


def test_the_pairing_study_finds_no_error_in_the_difference_of_two_equal_passes():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    model = T5Model(T5Config(vocab_size=8, **sizes)).eval()
    text = torch.zeros(2048, dtype=torch.long)
    weak, strong = (paired_rounding.decoder_errors(model, text, g, 0) for g in (1, 9))
    assert strong == pytest.approx(weak, rel=1e-3)
    assert weak["NVFP4", True] > weak["FP8", True] > weak["INT8", True] > 0


def test_the_shapes_study_holds_its_scored_captions_out(tmp_path, monkeypatch):
    monkeypatch.setattr(video_calibration, "CLIPS", 210)
    monkeypatch.setattr(video_calibration, "write_mp4", lambda path, *_: path.touch())
    seen, unseen = video_calibration.write_shapes(tmp_path / "shapes")
    written = {file.read_text() for file in (tmp_path / "shapes").glob("*.txt")}
    assert written == set(seen)
    assert len(set(unseen) - written) == 16


def test_a_drawn_shape_moves_as_its_caption_says():
    clip = video_calibration.draw(("white", "circle", "right", "black"), random.Random(0))
    ink = clip[..., 0] - 10.0
    middles = (ink.sum(1) * torch.arange(ink.shape[2])).sum(1) / ink.sum((1, 2))
    assert middles.diff().tolist() == pytest.approx([3] * 4, abs=0.05)


@pytest.mark.long
def test_the_video_study_starts_qat_from_the_calibrated_model(tmp_path, monkeypatch):
    frozen = [*video_calibration.TEACHER_QAT, "trainer.max_steps=1", "optim.warmup_steps=0"]
    monkeypatch.setattr(video_calibration, "TEACHER_QAT", frozen)
    monkeypatch.setattr(video_calibration, "NOISE_SEEDS", [0])
    settings = [*SMALL, "callbacks.export.formats=[nvfp4]", "validation.keep_best=false"]
    dense, sampler = qat_recovery.train(tmp_path, SMALL), ["validation.guidance=4"]
    score = video_calibration.against_dense(dense, ["a fox"], sampler)
    options = Namespace(effort=["quick"], rank=0, qat=True, lr=1e-4, out=tmp_path)
    prompts = [f"scene {number}" for number in range(8)]
    found = video_calibration.measure(dense, settings, sampler, prompts, score, options)
    assert found.pop("dense") == 0 > max(found.values())
    assert found["rounded, paired"] > found["rounded"]
    (before,) = map(load_file, tmp_path.glob("scores-*/quick-0/transformer/*l.safetensors"))
    after = map(load_file, tmp_path.glob("scores-*/*/export-nvfp4/transformer/*l.safetensors"))
    codes = [name for name, tensor in before.items() if tensor.dtype == torch.uint8]
    kept = [all(torch.equal(before[name], each[name]) for name in codes) for each in after]
    assert codes and sorted(kept) == [False, True]  # QAT alone, and QAT from the calibrated model
