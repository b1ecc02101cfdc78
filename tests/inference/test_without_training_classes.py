"""Saved weights open after the classes that trained them are gone."""

import json
import sys
from pathlib import Path

import pytest
import torch

import videodit
from tests.support.runs import PLAIN, QAT, SMALL, exported_weights, train
from videodit.cli.main import main

CODE = """
import lightning
import torch

from videodit.methods import DMD2, FlowMatching
from videodit.parallel import SingleDevice

class Loss(FlowMatching):
    strength: float = 1.0

class FewSteps(DMD2): pass
class Optimizer(torch.optim.AdamW): pass
class Logger(lightning.pytorch.loggers.CSVLogger): pass
class Strategy(SingleDevice): pass

class Callback(lightning.Callback):
    def state_dict(self):
        return {"seen": torch.ones(2)}
"""
CLASSES = {
    "method": "Loss", "optim": "Optimizer", "logger": "Logger", "strategy": "Strategy",
    "+callbacks.own": "Callback",
}  # fmt: skip
SHORT = [*SMALL, "trainer.max_steps=2", "optim.lr=0.01", "precision.compute_dtype=fp32"]


def train_and_forget(module, *overrides, classes=CLASSES):
    """Train `run` with classes from a module or from `__main__`, and then remove them."""
    targets = [f"{key}._target_={module}.{name}" for key, name in classes.items()]
    with pytest.MonkeyPatch.context() as patch:
        if module == "__main__":
            exec(CODE, defined := {"__name__": "__main__"})
            for name in classes.values():
                patch.setattr(sys.modules["__main__"], name, defined[name], raising=False)
        else:
            Path(f"{module}.py").write_text(CODE)
            patch.syspath_prepend(Path.cwd())
        train("run", *overrides, *targets, base=SHORT)
        pixels = videodit.load("run").sample("a cat").pixels
    if module != "__main__":
        Path(f"{module}.py").unlink()
        del sys.modules[module]
    with pytest.raises(videodit.UserError, match="cannot be imported"):
        videodit.compose(targets[:1])
    return pixels


@pytest.mark.parametrize("module", ["gone", pytest.param("__main__", marks=pytest.mark.ci)])
def test_a_run_its_checkpoint_and_its_export_need_none_of_its_training_classes(module):
    expected = train_and_forget(module, *QAT, "adapter=lora", "+method.strength=2")
    for n, source in enumerate(["run", "run/checkpoints/step-000002", "run/export"]):
        assert torch.equal(videodit.load(source).sample("a cat").pixels, expected)
        assert main(["sample", source, "--prompt=a cat", f"--out={n}.mp4"]) == 0
        assert main(["export", source, f"dense{n}"]) == 0
        assert torch.equal(exported_weights(f"dense{n}"), exported_weights("run/export"))
        packed = [f"packed{n}", "--format=nvfp4", "--calibration-passes=1"]
        assert main(["export", source, *packed]) == 0
        train(f"next{n}", f"init_from={source}", "optim.lr=0", "trainer.max_steps=1", base=SHORT)
        assert torch.equal(exported_weights(f"next{n}/export"), exported_weights("run/export"))
    assert main(["sample", "packed0", "--prompt=a cat", "--out=packed.mp4"]) == 0


@pytest.mark.ci
def test_such_a_run_is_evaluated_compared_ranked_and_used_as_a_teacher():
    train_and_forget("gone", *QAT, "adapter=lora")
    train("dense", base=SHORT)
    assert main(["evaluate", "run"]) == 0
    assert main(["compare", "dense", "run", "--out=report", "--seeds=1"]) == 0
    assert main(["sensitivity", "run", "--samples=1"]) == 0
    teacher = ["method.teacher_weight=1", "roles.teacher.init_from=run"]
    assert train("taught", *teacher, base=SHORT).step == 2


@pytest.mark.ci
def test_a_student_of_a_method_that_is_gone_keeps_its_few_steps():
    train("teacher", base=[*SHORT, "validation.steps=6"])
    distilling = ["method=dmd2", "method.sigmas=[1.0,0.6]", "init_from=teacher"]
    distilling += ["method.rollout=data", "method.student_every=1", "method.guidance=1"]
    distilling += ["method.shift=1", "method.clamp=[0.02,0.98]"]
    expected = train_and_forget("gone", *distilling, classes={"method": "FewSteps"})
    model = videodit.load("run")
    assert (model.config.validation.solver, model.config.validation.sigmas) == ("renoise", (1, 0.6))
    assert torch.equal(model.sample("a cat").pixels, expected)
    assert main(["compare", "teacher", "run", "--out=report", "--seeds=1"]) == 0
    assert json.loads(Path("report/report.json").read_text())["distilled"]


def test_the_sections_that_only_training_uses_are_not_read():
    train("run", base=SHORT)
    expected = videodit.load("run").sample("a clip").pixels
    record = json.loads((file := Path("run/checkpoints/step-000002/checkpoint.json")).read_text())
    for section in ("method", "optim", "logger", "strategy", "callbacks", "roles"):
        record["config"][section] = ["not", "a", "section"]
    file.write_text(json.dumps(record | {"checksum": None}))
    assert torch.equal(videodit.load("run").sample("a clip").pixels, expected)


def test_a_run_in_a_precision_that_is_gone_is_served_in_another():
    train("run", "precision=int8_qat", "precision.start=0", base=SHORT)
    expected = videodit.load("run/export", ["precision=nvfp4_qat", *PLAIN]).sample("a").pixels
    file = Path("run/export/videodit.json")
    file.write_text(file.read_text().replace("videodit.quant.Int8QAT", "gone.Coarse"))
    with pytest.raises(videodit.UserError, match="If you edited it, set its checksum to null"):
        videodit.load("run/export")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"checksum": None}))
    with pytest.raises(videodit.UserError, match=r"gone\.Coarse, which is not part of"):
        videodit.load("run/export")
    found = videodit.load("run/export", ["precision=nvfp4_qat", *PLAIN]).sample("a").pixels
    assert torch.equal(found, expected)
