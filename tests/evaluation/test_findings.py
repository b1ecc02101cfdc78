import json
from pathlib import Path

import pytest
from transformers import Dinov2Config, Dinov2Model

import videodit
from tests.support.runs import SHORT, train
from videodit.evaluation.findings import findings

SIZE = ["data.frames=5", "data.height=32", "data.width=32", "validation.steps=2"]
pytestmark = pytest.mark.usefixtures("no_dinov2")


def row(name, **by_sample):
    means = {metric: sum(values) / len(values) for metric, values in by_sample.items()}
    return {"name": name, "by_sample": by_sample, "worst_layers": [], "bytes": 1e9} | means


def found(own, fp8, dense=(0.8, 0.8, 0.8, 0.8), **more):
    summary = {"against": "dense", "distilled": False, "clips": 2, "sampled": [0, 1, 0, 1]}
    summary |= {"labels": ["a fox", "a lake"], "fp8": row("FP8", **fp8), "mine": row("Mine", **own)}
    summary["dense"] = row("Dense", prompt_match=dense, psnr=[100] * 4)
    summary["mine"] |= more
    return findings(summary, "mine")


FP8 = {"prompt_match": [0.8, 0.7, 0.8, 0.7], "psnr": [40, 41, 42, 43]}


def test_the_first_sentence_has_its_own_scores_beside_dense_and_fp8_and_decides():
    own = {"prompt_match": [0.7, 0.8, 0.7, 0.8], "psnr": [35, 35, 36, 38]}
    assert found(own, FP8)["findings"][0] == (
        "Mine has a prompt match of 0.75 (Dense: 0.80, FP8: 0.75) and a PSNR of 36.0 dB to the "
        "dense samples (FP8: 41.5 dB), so it trails FP8, beyond the noise."
    )
    near = own | {"psnr": [41, 40, 43, 42]}
    assert found(near, FP8)["findings"][0].endswith("so 4 samples cannot tell it from FP8.")


def test_a_prompt_that_is_no_longer_followed_is_worse_than_a_low_psnr():
    own = {"prompt_match": [0.8, 0.3, 0.8, 0.3], "psnr": [20, 40, 22, 40]}
    assert found(own, FP8)["findings"][1] == (
        'Its worst prompt is "a lake", with a prompt match of 0.30 (Dense: 0.80).'
    )
    followed = found(own | {"prompt_match": [0.8, 0.78, 0.8, 0.78]}, FP8)
    assert followed["worst_clip"] == 0 and "a PSNR of 21.0 dB" in followed["findings"][1]


@pytest.mark.ci
def test_a_file_for_comfyui_leads_unpaired_and_its_size_buys_the_worst_layers(tiny_wan, tiny_judge):
    model = videodit.load(tiny_wan, [*SIZE, f"validation.judge={tiny_judge}"])
    options = {"effort": "quick", "samples": 2, "format": "comfyui"}
    result = model.quantize("a.safetensors", seeds=1, **options)
    summary, (first, worst, layers) = result.report.summary, result.report.findings
    assert summary["arms"][2:4] == ["calibrated_unpaired", "calibrated"]
    assert first.startswith("Calibrated (unpaired) has a prompt match of")
    for key in summary["arms"]:
        assert ("paired" in summary[key]["served"]) == (key == "calibrated")
    page = Path(result.report.dir, "report.html").read_text()
    assert page.index("has a prompt match") < page.index("Its worst prompt") < page.index("<table")
    assert page.split('<section class="clip">')[1].count(", the worst") == 1
    assert summary["labels"][summary["worst_clip"]][:60] in worst

    size = layers.partition("--size ")[2].partition("`")[0]
    spared = model.quantize("b.safetensors", seeds=0, size=size, **options)
    assert spared.errors["transformer"]["rounded"] < 0.7 * result.errors["transformer"]["rounded"]


def test_the_worst_prompt_is_shown_first_however_late_it_comes(tiny_wan, monkeypatch):
    videodit.load(tiny_wan, SIZE).export("packed", "nvfp4", nearest=True, calibration_passes=1)
    monkeypatch.setattr("videodit.evaluation.findings._worst", lambda *_: (5, "The last."))
    prompts = [f"fox number {number}" for number in range(6)]
    videodit.compare(tiny_wan, "packed", out="out", overrides=SIZE, prompts=prompts, seeds=1)
    clips = Path("out/report.html").read_text().split('<section class="clip">')[1:]
    assert [clip.partition("fox number ")[2][0] for clip in clips] == list("50123")
    assert json.loads(Path("out/report.json").read_text())["shipped"] == "ptq"


def test_a_student_is_scored_on_prompts_without_its_teachers_noise(tiny_wan, tiny_judge):
    size = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 56}
    Dinov2Model(Dinov2Config(**size, image_size=224)).save_pretrained("dinov2")
    distilling = [f"model.pretrained={tiny_wan}", "method=dmd2", "trainer.max_steps=1"]
    train("student", *distilling, base=SHORT)
    report = videodit.compare(
        tiny_wan, "student", out="out", prompts=["a fox", "a lake"], seeds=2, dinov2="dinov2",
        overrides=[*SIZE[:3], f"validation.judge={tiny_judge}"],
    )  # fmt: skip
    first = report.findings[0]
    assert first.startswith("Student has a prompt match of") and "other seeds" in first
    assert report.scores["Teacher"]["dinov2"] > 0  # which is how much its own samples vary
    page = Path("out/report.html").read_text()
    assert "MS-SSIM</th>" not in page and "PSNR" not in page and "Flicker</th>" in page
