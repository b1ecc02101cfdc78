import json
from pathlib import Path

import pytest

from tools import against_diffusers, real_check
from videodit.models.encoders import Encoders

SIZE = ["data.frames=9", "data.height=64", "data.width=64", "validation.steps=2"]
SIZE += ["precision.compute_dtype=fp32"]


def errors(model):
    found = against_diffusers.errors(str(model), SIZE, Path())
    return {each["name"]: each["error"] > each["limit"] for each in found}


@pytest.mark.parametrize(
    "kind", ["t2v", "t2v-a14b", "2.0", pytest.param("2.3", marks=pytest.mark.ci)]
)
def test_both_families_agree_with_stock_diffusers(tiny, tiny_ltx2, kind):
    differs = errors(tiny_ltx2(kind) if kind[0] == "2" else tiny(kind))
    assert differs == dict.fromkeys(["text", "latents", "velocity", "sample"], False)


def test_a_wrong_text_encoder_shows_in_all_that_follows_from_it(tiny_wan, monkeypatch):
    ready = Encoders.ready_conditions
    monkeypatch.setattr(Encoders, "ready_conditions", lambda *own: {"text": -ready(*own)["text"]})
    assert errors(tiny_wan) == {"text": True, "latents": False, "velocity": True, "sample": True}


def test_it_refuses_a_folder_of_the_users_and_a_model_that_needs_pictures(tiny, capsys):
    Path("mine/LoRA").mkdir(parents=True)
    assert real_check.main([str(tiny("t2v")), "--out=mine"]) == 2 and Path("mine/LoRA").exists()
    assert real_check.main(["i2v-a14b", "--out=new"]) == 2 and not Path("new").exists()
    assert "not a pretrained text-to-video model" in capsys.readouterr().err


@pytest.mark.long
@pytest.mark.parametrize("kind", ["t2v", "2.0"])
def test_one_command_writes_a_page_and_a_second_runs_nothing(tiny, tiny_ltx2, kind, monkeypatch):
    words = [str(tiny_ltx2(kind) if kind[0] == "2" else tiny(kind)), *SIZE, "--out=out"]
    assert real_check.main(words) == 0
    stages = json.loads(Path("out/summary.json").read_text())["stages"]
    assert [stage["outcome"] for stage in stages.values()] == ["passed"] * 4
    assert len(stages["QAT"]["losses"]) == 6 and stages["LoRA"]["plan"]["host_bytes"] > 0
    page = Path("out/index.html").read_text()
    assert "quantize: passed" in page and "The layers that hurt most" in page
    monkeypatch.setattr(real_check, "_in_a_process", None)
    assert real_check.main(words) == 0


@pytest.mark.long
def test_by_the_plans_wan_1_3b_takes_under_an_hour_on_a_24_gb_card():
    stages = real_check.plans("t2v-1.3b", real_check.SHORTER, Path("out"), "RTX4090")
    assert stages["LoRA"]["fits"] and stages["quantize"]["plan"]["gpu_bytes"] < 24 * 2**30
    assert 60 < real_check.planned_seconds(stages) < 3600
