"""Presets sample as their makers do, and what began before that goes on as it did."""

from pathlib import Path

import pytest
import yaml
from diffusers.pipelines.ltx2.utils import DEFAULT_NEGATIVE_PROMPT

import videodit
from tests.support import ltx2
from tests.support.runs import SHORT, series, train
from tests.support.videos import write_clips
from videodit.cli.main import main
from videodit.core.flow import shift_for

WAN, LTX = ["model.variant=t2v-1.3b"], ["model=ltx2", "model.variant=2.3"]
AS_BEFORE = ["validation.solver=euler", "validation.negative_prompt=''"]


def saved(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


def test_the_presets_have_their_makers_solver_shift_and_a_negative_prompt():
    wan, ltx = (videodit.compose(model).validation for model in (WAN, LTX))
    assert (wan.solver, wan.shift) == ("unipc", 5) and "watermark" in wan.negative_prompt
    assert (ltx.solver, ltx.negative_prompt) == ("euler", DEFAULT_NEGATIVE_PROMPT)
    assert ltx.shift == pytest.approx(shift_for("tokens", 4096), abs=1e-3)
    for model, prompt in [(WAN, wan.negative_prompt), (LTX, DEFAULT_NEGATIVE_PROMPT)]:
        distilling = videodit.compose([*model, "method=dmd2"])
        assert distilling.method.negative_prompt == prompt
        assert (distilling.validation.solver, distilling.validation.shift) == ("renoise", 1)


@pytest.mark.parametrize(
    "overrides",
    [
        [*WAN, "validation.guidance=1"],
        [*WAN, "method=dmd2", "method.guidance=1"],
        [*WAN, "task=pairs"],
        ["model=ltx2", "model.variant=2.5-distilled"],
    ],
)
def test_what_is_not_guided_by_text_has_no_negative_prompt(overrides):
    config = videodit.compose(overrides)
    assert config.validation.negative_prompt == getattr(config.method, "negative_prompt", "") == ""


def test_a_run_from_before_keeps_its_function_and_a_new_one_has_the_makers():
    settings = [*ltx2.NANO, *ltx2.SHORT, "task=i2v", "optim.lr=1e-2", "optim.schedule=constant"]
    train("whole", "model.cross_timestep=true", base=settings)
    train("resumed", "model.cross_timestep=true", "trainer.max_steps=2", base=settings)
    train("resumed", base=settings)
    train("forked", "resume=whole/checkpoints/step-000002", base=settings)
    train("new", base=settings)
    assert series("resumed") == series("whole") != series("new")
    assert series("forked")[4] == series("whole")[4]
    assert saved("new")["model"]["cross_timestep"] == "gate"
    with pytest.raises(videodit.UserError, match=r"model\.cross_timestep"):
        train("resumed", "model.cross_timestep=gate", base=settings)


def test_a_run_and_an_encoded_folder_from_before_validate_as_they_did(tiny_wan, capsys):
    settings = [*SHORT, f"model.pretrained={tiny_wan}", "trainer.max_steps=1", "validation.every=1"]
    settings += ["validation.loss_clips=0", "callbacks.export=null"]
    clips = f"data.train={write_clips(Path('clips'), 1)}"
    train("run", clips, *AS_BEFORE, base=settings)
    train("run", clips, "trainer.max_steps=2", base=settings)
    assert (
        saved("run")["validation"]["solver"],
        saved("run")["validation"]["negative_prompt"],
    ) == (
        "euler",
        "",
    )

    assert main(["encode", *settings, clips, *AS_BEFORE, "--out=encoded"]) == 0
    train("old", "data.train=encoded", base=settings)
    assert "encoded without the model's validation.negative_prompt" in capsys.readouterr().out
    assert main(["encode", *settings, clips, "--out=encoded"]) == 0
    train("new", "data.train=encoded", base=settings)
    assert not saved("old")["validation"]["negative_prompt"]
    assert saved("new")["validation"]["negative_prompt"]
