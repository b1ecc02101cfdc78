"""A class moves from a notebook to a module, and keeps its run."""

import ast
import json
import sys
from pathlib import Path

import pytest
import torch

import videodit
from tests.support.runs import QAT, SMALL, exported_weights, series, train
from videodit.cli.main import main

CODE = """
import torch

from videodit.models.wan import Wan
from videodit.quant import NVFP4QAT

class Quiet(Wan):
    def velocity(self, model, latents, sigma, conditions):
        return super().velocity(model, latents, torch.mul(sigma, 0.5), conditions)

class FourSix(NVFP4QAT):
    pass
"""
RUN = [*SMALL, *QAT, "trainer.max_steps=2", "precision.activation_scale=static"]
RUN += ["precision.compute_dtype=fp32"]


def classes(module):
    return [f"model._target_={module}.Quiet", f"precision._target_={module}.FourSix"]


@pytest.fixture
def notebook(monkeypatch):
    """A `__main__` that has run the code, statement by statement as IPython does."""
    monkeypatch.setitem(sys.modules, "__main__", cells := type(sys)("__main__"))
    for statement in ast.parse(CODE).body:
        exec(ast.unparse(statement), vars(cells))
    return cells


@pytest.fixture
def write(monkeypatch):
    """Writes the code as a module in the working folder."""
    names = []

    def module(name, code=CODE):
        names.append(name)
        Path(f"{name}.py").write_text(code)
        monkeypatch.syspath_prepend(Path.cwd())

    yield module
    for name in names:
        sys.modules.pop(name, None)


def close(notebook):
    del notebook.Quiet, notebook.FourSix


def test_a_moved_run_is_found_and_resumed_exactly_and_records_its_new_names(
    notebook, write, capsys
):
    run = [*RUN, "trainer.max_steps=4", "callbacks.export=null"]
    first = videodit.train(videodit.compose([*run, *classes("__main__")]))
    expected = series(first.dir)
    Path(first.dir, "checkpoints/step-000004").rename("whole")
    close(notebook)
    with pytest.raises(videodit.UserError, match=r"use model\._target_=my_code\.Quiet"):
        videodit.compose([*run, *classes("__main__")])

    write("my_code")
    capsys.readouterr()
    assert videodit.train(videodit.compose([*run, *classes("my_code")])).dir == first.dir
    printed = capsys.readouterr().out
    assert "resuming from step 2" in printed and "edited" not in printed
    assert series(first.dir) == expected
    record = json.loads(Path(first.dir, "checkpoints/step-000004/checkpoint.json").read_text())
    assert record["config"]["precision"]["_target_"] == "my_code.FourSix"
    assert sorted(record["code"]) == ["my_code.FourSix", "my_code.Quiet"]


def test_a_moved_run_is_sampled_exported_and_started_from(notebook, write):
    train("run", *classes("__main__"), base=RUN)
    expected = videodit.load("run").sample("a cat").pixels
    close(notebook)
    with pytest.raises(videodit.UserError, match=r"use model\._target_=my_code\.Quiet"):
        videodit.load("run")

    write("my_code")
    moved = classes("my_code")
    for source in ("run", "run/export"):
        assert torch.equal(videodit.load(source, moved).sample("a cat").pixels, expected)
    assert main(["export", "run", "packed", "--format=nvfp4", *moved]) == 0
    record = json.loads(Path("packed/videodit.json").read_text())
    assert record["config"]["precision"]["_target_"] == "my_code.FourSix"
    assert not record["post_training"]
    train("run", *moved, "callbacks.export.formats=[nvfp4]", base=RUN)  # which has finished
    assert Path("run/export-nvfp4/videodit.json").exists()
    train("next", *moved, "init_from=run", "optim.lr=0", base=RUN)
    assert torch.equal(exported_weights("next/export"), exported_weights("run/export"))


@pytest.mark.ci
def test_a_moved_lora_run_is_evaluated_quantized_compared_and_started_from(notebook, write):
    train("run", *classes("__main__"), "adapter=lora", base=RUN)
    train("dense", "trainer.max_steps=2")
    train("shipped", base=RUN)
    close(notebook)
    write("my_code")
    moved = classes("my_code")
    assert main(["sample", "run", "--prompt=a cat", "--out=cat.mp4", *moved]) == 0
    assert main(["evaluate", "run", *moved]) == 0
    quick = ["--effort=quick", "--samples=3", "--seeds=0"]
    assert main(["quantize", "run", "small", *quick, *moved]) == 0
    assert main(["compare", "dense", "shipped", "run", *moved, "--out=report", "--seeds=1"]) == 0
    named = [json.loads(f.read_text())["config"] for f in Path("report").glob("qat*/videodit.json")]
    assert {(each["model"]["_target_"], each["precision"]["_target_"]) for each in named} == {
        ("videodit.models.wan.Wan", "videodit.quant.NVFP4QAT"),
        ("my_code.Quiet", "my_code.FourSix"),
    }
    train("next", *moved, "init_from=run", "optim.lr=0", base=RUN)
    assert torch.equal(exported_weights("next/export"), exported_weights("run/export"))


def test_a_users_adapter_is_named_as_the_error_says(write):
    write("my_lora", "from videodit.lora import LoRA\nclass Mine(LoRA): pass\n")
    named = "adapter._target_=my_lora.Mine"
    result = train("run", "adapter=lora", named, "trainer.max_steps=1")
    del sys.modules["my_lora"]
    with pytest.raises(videodit.UserError, match=f"add {named}"):
        videodit.load(result)
    assert "my_lora" not in sys.modules
    assert main(["export", "run", "out", "--format=lora", named]) == 0


def test_a_class_that_was_edited_as_it_moved_says_so(notebook, write, capsys):
    train("run", *classes("__main__"), base=RUN)
    write("my_code", CODE.replace("0.5", "0.25"))
    for use in (
        lambda: videodit.load("run", classes("my_code")),
        lambda: train("run", *classes("my_code"), base=RUN),
    ):
        capsys.readouterr()
        use()
        printed = capsys.readouterr().out
        assert "my_code.Quiet has been edited" in printed and "FourSix has been" not in printed


def test_a_namesake_is_another_class_for_as_long_as_the_first_is_there(write):
    write("first", CODE + "open('imported', 'w').close()\n")
    write("second", CODE + "class Other(NVFP4QAT): pass\n")
    train("run", *classes("first"), base=RUN)
    with pytest.raises(videodit.UserError, match=r"was first\.Quiet, is now second\.Quiet"):
        train("run", *classes("second"), base=RUN)

    del sys.modules["first"]
    Path("imported").unlink()
    with pytest.raises(videodit.UserError, match=r"was first\.Quiet, is now second\.Quiet"):
        train("run", *classes("second"), base=RUN)
    assert not Path("imported").exists()

    write("first", "")
    assert train("run", *classes("second"), base=RUN).step == 2
    with pytest.raises(videodit.UserError, match=r"was first\.FourSix, is now second\.Other"):
        train("run", *classes("second"), "precision._target_=second.Other", base=RUN)
