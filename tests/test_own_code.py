"""A user's own model, method and callback, from a folder of their own."""

import re
import shutil
import sys
from pathlib import Path

import pytest

import videodit
from tests.support.runs import QAT, ROOT, SMALL, series, train
from videodit.cli.main import main

FAMILY = """
from videodit.models.wan import Wan

class Mute(Wan):
    def velocity(self, model, latents, sigma, conditions):
        silence = {"text": 0 * conditions["text"]}
        return super().velocity(model, latents, sigma, conditions | silence)
"""


@pytest.fixture
def mine(monkeypatch):
    """The files that `docs/extending.md` shows, each under the name in its first line."""
    page = (ROOT / "docs/extending.md").read_text()
    for name, text in re.findall(r"```\w+\n# (mine/\S+)\n(.*?)```", page, re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield Path("mine")
    for name in ("my_code", "my_family"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.ci)])
def test_the_docs_method_and_callback_take_part_in_a_run(mine, ranks):
    layout = ["strategy=fsdp", "trainer.devices=2"] if ranks > 1 else []
    settings = [*SMALL, *QAT, "data.global_batch_size=2", "trainer.max_steps=2"]
    own = ["--config-dir=mine", "method=huber", "+callbacks.samples._target_=my_code.Samples"]
    assert main(["train", *settings, *layout, *own, "method.delta=1000", "run.dir=run"]) == 0
    assert series("run", "train/samples") == {1: 2, 2: 4}
    # With a large delta it is half the squared error.
    plain = train("plain", "method.timesteps=uniform", "method.shift=1", base=settings)
    assert series("run")[1] == pytest.approx(series(plain.dir)[1] / 2, rel=1e-4)


def test_a_family_of_ones_own_trains_exports_and_samples(mine):
    (mine / "my_family.py").write_text(FAMILY)
    shutil.copytree(ROOT / "configs/hydra/model/wan", mine / "model/mute")
    choice = (ROOT / "configs/hydra/model/wan.yaml").read_text()
    choice = choice.replace("videodit.models.wan.Wan", "my_family.Mute")
    (mine / "model/mute.yaml").write_text(choice.replace("family: wan", "family: mute"))
    config = videodit.compose([*SMALL, *QAT, "model=mute", "run.dir=run"], config_dir=mine)
    model = videodit.load(videodit.train(config).dir)
    assert model.sample("one").pixels.equal(model.sample("another").pixels)
    assert not model.sample("one").pixels.equal(model.sample("one", seed=1).pixels)


def test_a_target_that_is_not_found_says_where_to_put_it():
    with pytest.raises(videodit.UserError, match="--config-dir"):
        videodit.compose(["method._target_=nowhere.Method"])
