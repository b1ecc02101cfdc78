"""What a researcher's own method is given, may return, and is told."""

import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import videodit
from tests.support.layouts import layouts
from tests.support.runs import SHORT, SMALL, series, train
from videodit.config.own_code import code_digests
from videodit.methods import FlowMatching


class Terms(FlowMatching):
    def loss(self, role, denoisers, task, batch):
        loss = super().loss(role, denoisers, task, batch)
        (slot,) = batch.slots
        terms = {"loss": loss, "double": 2 * loss, "slot": slot.index}
        return terms | ({"first": 5.0} if slot.index == 0 else {})


@pytest.mark.parametrize("layout", [pytest.param([], id="single"), *layouts(ci="ddp zero3")])
def test_extra_terms_are_logged_as_means_over_the_global_batch_and_train_nothing(layout):
    base = [*SMALL, *layout, "data.global_batch_size=4", "trainer.max_steps=2"]
    train("run", f"method._target_={__name__}.Terms", base=base)
    assert series("run") == series(train("plain", base=base).dir)
    assert series("run", "train/double") == {n: 2 * loss for n, loss in series("run").items()}
    assert series("run", "train/slot") == {1: 1.5, 2: 1.5}
    assert series("run", "train/first") == {1: 5, 2: 5}


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda loss: {"total": loss}, "should return a scalar tensor"),
        (lambda loss: (loss, {}), "should return a scalar tensor"),
        (lambda loss: {"loss": loss, "each": torch.ones(2)}, "each, which is not a scalar"),
        (lambda loss: {"loss": loss, "lr": 1}, "rename it"),
    ],
)
def test_a_loss_of_the_wrong_form_is_explained(returned, message, monkeypatch):
    monkeypatch.setattr(FlowMatching, "loss", lambda *_: returned(torch.ones(())))
    with pytest.raises(videodit.UserError, match=message):
        train("run")


@pytest.fixture
def two_experts(tiny):
    sizes = ["data.height=64", "data.width=64", "trainer.max_steps=16", "checkpoint.every=0"]
    return [*SHORT, f"model.pretrained={tiny('t2v-a14b')}", "adapter=lora", *sizes]


def test_the_guides_method_trains_both_experts(two_experts, mine, capsys):
    config = videodit.compose([*two_experts, "method=huber", "run.dir=run"], config_dir=mine)
    videodit.train(config)
    for expert in ("high_noise", "low_noise"):
        factors = load_file(f"run/export/adapter_{expert}.safetensors")
        assert all(factor.any() for factor in factors.values())
    assert "has trained in none" not in capsys.readouterr().out


class FirstExpertOnly(FlowMatching):
    def draw(self, denoiser, batch):
        return "transformer", [0.9] * len(batch.slots)


def test_a_method_that_names_one_of_two_experts_is_warned_of(two_experts, capsys):
    own = f"method._target_={__name__}.FirstExpertOnly"
    train("run", own, "callbacks.export=null", base=two_experts)
    assert "low_noise has trained in none of the last 16 steps" in capsys.readouterr().out


CODE = """
from videodit.methods import FlowMatching

WEIGHT = 1.0
OFFSETS = {"flow": [0.0]}

def scaled(loss):
    return WEIGHT * loss + OFFSETS["flow"][0]

class Mine(FlowMatching):
    power: int = 1

    def loss(self, role, denoisers, task, batch):
        loss = super().loss(role, denoisers, task, batch)
        return scaled(loss) ** self.power if role in {"student", "other"} else None
"""


@pytest.fixture
def define(monkeypatch):
    """Runs a notebook's cell, whose classes have no source file, and gives their override."""

    def run(code):
        monkeypatch.setitem(sys.modules, "__main__", main := type(sys)("__main__"))
        exec(code, vars(main))
        return "method._target_=__main__.Mine"

    return run


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("** self.power", "* self.power", True),
        ("WEIGHT = 1.0", "WEIGHT = 2.0", True),
        ("WEIGHT * loss", "WEIGHT + loss", True),
        ("[0.0]}", "[0.5]}", True),
        ("power: int = 1", "power: int = 2", True),
        ("batch):\n", 'batch):\n        """Words."""\n\n        # More words.\n', False),
        ("WEIGHT = 1.0", "WEIGHT = 1.0\nUNUSED = 3", False),
    ],
)
def test_only_an_edit_that_the_class_runs_counts(old, new, counts, define):
    before = code_digests(videodit.compose([define(CODE)]))
    after = code_digests(videodit.compose([define(CODE.replace(old, new))]))
    assert list(before) == ["__main__.Mine"]
    assert (before != after) == counts


def test_an_edit_to_a_module_that_the_class_calls_counts(define, monkeypatch):
    digests = []
    for factor in (1, 2):
        helper = type(sys)("helper")
        helper.__file__ = "helper.py"
        exec(f"def scaled(loss): return {factor} * loss", vars(helper))
        monkeypatch.setitem(sys.modules, "helper", helper)
        code = "import helper" + CODE.replace("return scaled(", "return helper.scaled(")
        digests.append(code_digests(videodit.compose([define(code)])))
    assert digests[0] != digests[1]


@pytest.mark.parametrize("max_steps", [2, 3], ids=["finished", "unfinished"])
def test_a_run_whose_class_was_edited_says_so(max_steps, define, capsys):
    train("run", define(CODE), "trainer.max_steps=2")
    train("run", define(CODE), "trainer.max_steps=2")
    assert "edited" not in capsys.readouterr().out
    edited = define(CODE.replace("WEIGHT = 1.0", "WEIGHT = 2.0"))
    assert train("run", edited, f"trainer.max_steps={max_steps}").step == max_steps
    assert "__main__.Mine has been edited" in capsys.readouterr().out
    assert Path("run/export").is_dir()
