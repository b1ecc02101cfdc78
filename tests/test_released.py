"""What the releases stored and computed. `fixtures/released` has the first one's losses."""

import hashlib
import json
import shutil
import sys
from pathlib import Path

import pytest

import videodit
from videodit.cli.main import main

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED = json.loads((FIXTURES / "released/expected.json").read_text())
SMALL = RELEASED["small"]


def series(run, key="train/loss"):
    return [row[key] for row in videodit.history(run) if key in row]


@pytest.fixture
def mine(monkeypatch):
    shutil.copytree(FIXTURES / "released/mine", "mine")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield "mine"
    for name in ("my_code", "my_parts"):
        sys.modules.pop(name, None)


def test_the_stored_files_of_each_format_are_as_they_were_written():
    for folder, expected in RELEASED["formats"].items():
        files = sorted(path for path in (FIXTURES / folder).rglob("*") if path.is_file())
        assert hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest() == expected


@pytest.mark.parametrize(("command", "losses"), RELEASED["losses"].items())
def test_a_command_keeps_its_losses(command, losses):
    result = videodit.train(videodit.compose([*SMALL, *command.split(), "callbacks.export=null"]))
    for key, values in losses.items():
        assert series(result, key) == pytest.approx(values, rel=2e-3)


def test_the_method_and_callback_of_the_guide_train_as_they_did(mine):
    own = ["method=huber", "method.delta=0.5", "+callbacks.samples._target_=my_code.Samples"]
    assert main(["train", f"--config-dir={mine}", *SMALL, *own]) == 0
    (run,) = Path("runs").iterdir()
    assert series(run) == pytest.approx(RELEASED["guide"]["losses"], rel=2e-3)
    assert series(run, "train/samples") == [2, 4, 6, 8]


def test_a_users_precision_task_strategy_and_callback_train_as_they_did(mine):
    own = ["precision=coarse", "task=mirrored", "strategy=alone"]
    own += ["+callbacks.hooks._target_=my_parts.Hooks", "validation.every=4", "validation.steps=1"]
    result = videodit.train(videodit.compose([*SMALL, *own], config_dir=mine))
    assert series(result) == pytest.approx(RELEASED["parts"]["losses"], rel=2e-3)
    assert series(result, "mine/samples") == [2, 2]
    assert series(result, "mine/loss") == series(result)[1::2]
    assert (result.dir / "hooks.txt").read_text() == "0 True"
