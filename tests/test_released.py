"""What the first release promised. `fixtures/released` was written by it: never regenerate that."""

import hashlib
import inspect
import json
import runpy
import shutil
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest
import yaml

import videodit
from videodit.cli.main import main

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests/fixtures"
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


@pytest.mark.parametrize(("command", "folder"), RELEASED["folders"].items())
def test_a_shipped_choice_keeps_its_default_run_folder(command, folder):
    # A run that has not started is named in the error, and nothing is trained.
    with pytest.raises(videodit.UserError, match=f"runs/{folder} "):
        videodit.history(videodit.compose(command.split()))


@pytest.mark.parametrize(("recipe", "folder"), RELEASED["distill"].items())
def test_a_distillation_recipe_keeps_its_default_folder(recipe, folder, capsys):
    assert main(["distill", "--recipe", recipe, "--cfg=job"]) == 0
    assert f"runs/{folder}/dmd2" in capsys.readouterr().out


def test_every_target_keeps_its_spelling():
    for file, targets in RELEASED["targets"].items():
        settings = yaml.safe_load((ROOT / "configs/hydra" / file).read_text())
        sections = [settings, *(value for value in settings.values() if isinstance(value, dict))]
        assert [each["_target_"] for each in sections if "_target_" in each] == targets
        assert all(inspect.isclass(resolve_name(target)) for target in targets)


def test_every_config_key_is_still_accepted():
    page = (ROOT / "docs/configuration.md").read_text()
    assert [key for key in RELEASED["keys"] if f"| `{key}`" not in page] == []


@pytest.mark.parametrize(("name", "parameters"), RELEASED["names"].items())
def test_a_documented_name_takes_the_arguments_that_it_took(name, parameters):
    found = resolve_name(name)
    if parameters is not None:
        now = inspect.signature(found).parameters
        assert [each for each in now if each in parameters] == parameters
        added = [now[each] for each in now if each not in parameters]
        assert all(each.default is not each.empty for each in added)


@pytest.mark.parametrize(("name", "methods"), RELEASED["abstract"].items())
def test_a_base_class_asks_for_no_new_method(name, methods):
    assert resolve_name(name).__abstractmethods__ <= set(methods)


def test_the_stored_files_of_each_format_are_as_they_were_written():
    for folder, expected in RELEASED["formats"].items():
        files = sorted(path for path in (FIXTURES / folder).rglob("*") if path.is_file())
        assert hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest() == expected


@pytest.mark.parametrize(("command", "losses"), RELEASED["losses"].items())
def test_a_command_keeps_its_losses(command, losses):
    result = videodit.train(videodit.compose([*SMALL, *command.split(), "callbacks.export=null"]))
    for key, values in losses.items():
        assert series(result, key) == pytest.approx(values, rel=2e-3)


@pytest.mark.ci
def test_the_example_of_the_api_page_runs():
    assert runpy.run_path(str(FIXTURES / "released/api_example.py"))["result"].step > 0
    assert Path("balloon.mp4").stat().st_size


def test_the_method_and_callback_of_the_guide_train_as_they_did(mine):
    own = ["method=huber", "method.delta=0.5", "+callbacks.samples._target_=my_code.Samples"]
    assert main(["train", f"--config-dir={mine}", *SMALL, *own]) == 0
    (run,) = Path("runs").iterdir()
    assert run.name == RELEASED["guide"]["folder"]
    assert series(run) == pytest.approx(RELEASED["guide"]["losses"], rel=2e-3)
    assert series(run, "train/samples") == [2, 4, 6, 8]


def test_a_users_precision_task_strategy_logger_and_callback_train_as_they_did(mine):
    own = ["precision=coarse", "task=mirrored", "strategy=alone", "logger=notes"]
    own += ["+callbacks.hooks._target_=my_parts.Hooks", "validation.every=4", "validation.steps=1"]
    result = videodit.train(videodit.compose([*SMALL, *own], config_dir=mine))
    assert result.dir.name == RELEASED["parts"]["folder"]
    assert series(result) == pytest.approx(RELEASED["parts"]["losses"], rel=2e-3)
    assert series(result, "mine/samples") == [2, 2]
    assert series(result, "mine/loss") == series(result)[1::2]
    assert (result.dir / "hooks.txt").read_text() == "0 True"
    assert (result.dir / "notes.txt").read_text().splitlines() == [
        "video 0 True 9", "loss 1", "loss 2", "loss 3", "loss 4", "video 4 True 9", "closed True",
    ]  # fmt: skip
