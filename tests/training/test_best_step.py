"""Which step counts as the best, and what the summary, the page and `evaluate` say of it."""

import json
import shlex
from html import unescape
from pathlib import Path
from re import findall

import pytest
import torch

import videodit
from tests.support.runs import QAT, SMALL, exported_weights, listing, series, train
from tests.support.videos import write_clips
from videodit.cli.main import main
from videodit.runs import page

WATCHED = ["validation.every=2", "validation.clips=1", "validation.timesteps=[500]"]
WATCHED += ["validation.steps=1", "checkpoint.keep=1"]


class Spoil(videodit.RunCallback):
    """Makes every step after the second worse on any clip."""

    def after_step(self, module, metrics, batches):
        if module.step == 2:
            module.student.transformer.proj_out.bias.data += 10


def spoilt(*settings):
    config = videodit.compose([*SMALL, *WATCHED, "run.dir=run", "trainer.max_steps=4", *settings])
    videodit.train(config, callbacks=[Spoil()])


def test_the_step_of_the_lowest_held_out_loss_is_kept_named_and_exported(capsys, monkeypatch):
    spoilt(f"data.val={write_clips(Path('unseen'), 1)}")
    losses, summary = series("run", "val/loss"), capsys.readouterr().out
    assert losses[2] < losses[4] and listing("run/checkpoints") == ["step-000002", "step-000004"]
    page = Path("run/index.html").read_text()
    for text in (summary, page):
        assert f"step 2, with val/loss = {losses[2]:.4g}" in text and "export is of step 4" in text
    assert str(Path.cwd()) not in page

    assert main(shlex.split(findall("for the best: (.*)", summary)[0])[1:]) == 0
    monkeypatch.chdir("run")
    assert main(shlex.split(unescape(findall("the best: <code>(.*?)<", page)[0]))[1:]) == 0
    assert torch.equal(exported_weights("run-2"), exported_weights("../run-2"))
    assert (exported_weights("export") - exported_weights("run-2")).max() > 9


@pytest.mark.ci
@pytest.mark.parametrize(
    ("settings", "form"), [(QAT, "nvfp4"), (["adapter=lora", "init_from=base"], "lora")]
)
def test_the_best_step_is_exported_as_the_kind_of_model_that_the_run_makes(settings, form, capsys):
    train("base", "trainer.max_steps=1")
    spoilt(f"data.val={write_clips(Path('unseen'), 1)}", "callbacks.export.formats=null", *settings)
    summary = capsys.readouterr().out
    assert ("run/export-nvfp4\n" in summary) == (form == "nvfp4")
    command = shlex.split(findall("for the best: (.*)", summary)[0])
    assert command[-2:] == ["--format", form] and main(command[1:]) == 0


def test_scores_on_training_clips_choose_no_best_even_after_clips_are_held_out(capsys):
    spoilt("checkpoint.keep=2")
    assert "best" not in capsys.readouterr().out.replace(str(Path.cwd()), "")
    spoilt("trainer.max_steps=6", f"data.val={write_clips(Path('unseen'), 1)}")
    assert listing("run/checkpoints") == ["step-000006"]


def test_a_direction_without_a_metric_is_refused():
    with pytest.raises(videodit.UserError, match=r"add checkpoint\.best=METRIC"):
        videodit.compose(["checkpoint.best_is=max"])


def test_evaluate_scores_every_clip_that_it_is_given():
    def scores(*words):
        Path("scores.json").unlink(missing_ok=True)
        assert main(["evaluate", "run", "data.val=unseen", *words, "--out=scores.json"]) == 0
        return json.loads(Path("scores.json").read_text())

    train("run", *WATCHED, "validation.every=0", "validation.loss_clips=1", "trainer.max_steps=1")
    write_clips(Path("unseen"), 3)
    every, first = scores(), scores("validation.clips=1")
    assert (every["clips"], first["clips"]) == (3, 1)
    assert first["loss"] != every["loss"] == scores("validation.loss_clips=3")["loss"]


def test_the_page_parses_each_row_of_metrics_once(monkeypatch):
    parsed, parse = [], page.parse_rows
    monkeypatch.setattr(page, "parse_rows", lambda text: parsed.append(text) or parse(text))
    train("run", "checkpoint.every=1", "callbacks.export=null")
    assert b"".join(parsed) == Path("run/metrics.jsonl").read_bytes()
