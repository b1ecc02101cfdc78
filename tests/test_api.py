"""The Python API, as a notebook or a script uses it."""

import re
from pathlib import Path

import hydra
import pytest
from hydra.core.global_hydra import GlobalHydra

import videodit
from tests.support.runs import ROOT, SMALL, series, train


@pytest.mark.parametrize(
    "module", [videodit, videodit.extend, videodit.quant], ids=lambda module: module.__name__
)
def test_the_docs_list_exactly_what_is_exported(module):
    page = (ROOT / "docs/api.md").read_text()
    section = page.partition(f"\n## `{module.__name__}`\n")[2].partition("\n## ")[0]
    first_cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)[^`]*`", " ".join(first_cells))) == sorted(module.__all__)
    assert all(getattr(module, name) is not None for name in module.__all__)


def test_composing_leaves_the_callers_own_hydra_as_it_was(tmp_path):
    Path("mine.yaml").write_text("answer: 42")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert videodit.compose(["seed=3"]).seed == 3
        with pytest.raises(videodit.UserError):
            videodit.compose(["precision=none"])
        assert hydra.compose("mine").answer == 42
    videodit.compose()
    assert not GlobalHydra.instance().is_initialized()


def test_a_run_is_shown_by_its_config_result_or_folder_and_its_name_stays_text():
    settings = ["run.dir='<b>run'", "validation.every=3"]
    config = videodit.compose([*SMALL, *settings])
    with pytest.raises(videodit.UserError, match="has started"):
        videodit.show(config)
    result = videodit.train(config)
    rows = videodit.history(config)
    assert [row["step"] for row in rows] == list(range(7))
    assert {row["step"]: row["train/loss"] for row in rows[1:]} == series(result.dir)
    assert "val/ms_ssim" in rows[3]

    page = videodit.show(config).html
    assert page == videodit.show(result).html == videodit.show(result.dir).html
    assert "<video" in page and "<polyline" in page
    assert "&lt;b&gt;run" in page and "<b>run" not in page


def test_training_a_finished_run_again_returns_the_same_result():
    first, again = train("run"), train("run")
    assert (again.dir, again.step, again.metrics) == (first.dir, 6, first.metrics)
