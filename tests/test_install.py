"""An installed videodit, in an environment that has its requirements and none of the extras."""

import os
import shutil
import subprocess
import sys
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.runs import ROOT

pytestmark = pytest.mark.ci

MAIN_COMMAND = ["train", "model=wan", "precision=nvfp4_qat", "experiment=smoke"]


def requirements_of(name, extras=()):
    for requirement in map(Requirement, distribution(name).requires or ()):
        marker = requirement.marker
        if marker is None or any(marker.evaluate({"extra": e}) for e in ("", *extras)):
            yield requirement.name, tuple(requirement.extras)


def new_environment(folder):
    """The requirements are links to ours, which saves installing gigabytes."""
    venv.create(folder)
    (site,) = folder.glob("lib/python*/site-packages")
    todo, seen = list(requirements_of("videodit")), set()
    while todo:
        if (wanted := todo.pop()) not in seen:
            seen.add(wanted)
            todo += requirements_of(*wanted)
            found = distribution(wanted[0])
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(found.locate_file(top))
    return folder / "bin"


def as_wheel(folder):
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT]
    subprocess.run(build, check=True)
    return next(folder.glob("videodit-*.whl"))


def as_repository(folder):
    """Of the working tree, and not of its last commit."""
    for name in ("src", "configs"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        subprocess.run([*git, *words], check=True)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [as_wheel, as_repository])
def test_it_trains_in_an_empty_folder_outside_the_checkout(source, tmp_path):
    programs, work = new_environment(tmp_path / "environment"), Path("work")
    work.mkdir()
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    install = [sys.executable, "-m", "pip", "--python", programs / "python", "install", "--quiet"]
    subprocess.run([*install, source(tmp_path / "source")], check=True, env=environment)
    assert list(tmp_path.glob("environment/lib/*/site-packages/videodit/inference/prompts.txt"))

    def videodit(*words, **more):
        command = [programs / "videodit", *words]
        return subprocess.run(
            command, cwd=work, env=environment | more, capture_output=True, text=True
        )

    has_compiler = source is as_wheel
    more = {} if has_compiler else {"CXX": "no-such-compiler", "VIDEODIT_CACHE": "../cache"}
    result = videodit(*MAIN_COMMAND, "trainer.accelerator=cpu", **more)
    assert result.returncode == 0, result.stderr
    assert ("kernel: plain PyTorch" in result.stdout) != has_compiler
    assert list(work.glob("runs/*/export/transformer/config.json"))
    assert list(work.glob("runs/*/index.html"))  # from the templates
    if source is as_wheel:
        assert videodit("distill", "--recipe=wan_1_3b", "--cfg=job").returncode == 0
    else:
        refusal = videodit(*MAIN_COMMAND, "logger=wandb", "run.dir=logged")
        assert refusal.returncode == 2
        assert "pip install" in refusal.stderr and "wandb" in refusal.stderr
