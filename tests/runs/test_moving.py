"""A run goes on after its base, or its whole project, has moved."""

import os
import shutil
from pathlib import Path

import pytest
import torch

import videodit
from tests.support.damage import overwrite
from tests.support.runs import SHORT, SMALL, exported_weights, listing, series, signal_at, train
from tests.support.videos import write_clips
from videodit.cli.main import main
from videodit.core.errors import UserError
from videodit.core.signals import Stopped

pytestmark = pytest.mark.ci
TINY = [*SHORT, "model.pretrained=base", "data.train=clips", "optim.lr=1e-3"]
LORA = [*TINY, "adapter=lora"]


@pytest.fixture
def project(tiny_wan, tmp_path, monkeypatch):
    shutil.copytree(tiny_wan, "p/base")
    write_clips(Path("p/clips"), 2)
    monkeypatch.chdir("p")

    def move(name, how=shutil.move):
        how(Path.cwd(), tmp_path / name)
        os.chdir(tmp_path / name)

    return move


def stop_at(step, *settings):
    with pytest.raises(Stopped):
        videodit.train(videodit.compose([*settings, signal_at(step, "SIGTERM")]))


@pytest.mark.parametrize("how", [shutil.move, shutil.copytree])
def test_the_same_command_finds_its_default_folder_after_each_move(project, how, capsys):
    unbroken = train(Path("../unbroken").absolute(), base=LORA).dir
    stop_at(2, *LORA)
    (name,) = listing("runs")
    project("q", how)
    stop_at(4, *LORA)
    project("deeper/r [1]", how)
    result = videodit.train(videodit.compose(LORA))
    assert result.dir == Path.cwd() / "runs" / name
    assert "resuming from step 4" in capsys.readouterr().out
    assert series(result.dir) == series(unbroken)
    assert torch.equal(
        exported_weights(result.dir / "export"), exported_weights(unbroken / "export")
    )


def test_other_clips_of_the_same_name_start_a_run_of_their_own():
    for folder in ("clips", "other/clips"):
        write_clips(Path(folder), 1)
        videodit.train(videodit.compose([*SMALL, "trainer.max_steps=1", f"data.train={folder}"]))
    assert len(listing("runs")) == 2


def test_a_moved_project_keeps_its_init_from_its_adapter_files_and_its_place_after_going_back(
    project,
):
    train("lora", "trainer.max_steps=2", base=LORA)
    train("first", "trainer.max_steps=2", base=TINY)
    settings = [*LORA, "init_from=first", "adapter.merge=lora/export/adapter.safetensors"]
    stop_at(2, *settings, "run.dir=run")
    settings += ["run.dir=run", "resume=run/checkpoints/step-000002"]
    stop_at(4, *settings)
    expected = videodit.load("lora").sample("a clip").pixels
    project("q")
    shutil.rmtree("first")
    assert videodit.train(videodit.compose(settings)).step == 6
    assert not Path("run/replaced").exists()
    assert torch.equal(videodit.load("lora").sample("a clip").pixels, expected)


@pytest.mark.parametrize("settings", [TINY, LORA], ids=["whole", "lora"])
def test_a_base_in_a_new_place_is_known_by_its_contents(project, settings):
    stop_at(2, *settings, "run.dir=run")
    shutil.move("base", "moved")
    shutil.copytree("moved", "other")
    overwrite(min(Path("other/transformer").glob("*.safetensors")), at=0.7)
    with pytest.raises(UserError, match=r"model\.pretrained: was .*base, is now .*other"):
        train("run", "model.pretrained=other", base=settings)

    settings = [*settings, "model.pretrained=moved"]
    assert train("new", "init_from=run", "trainer.max_steps=1", base=settings).step == 1
    assert train("fork", "resume=run", base=settings).step == 6
    stop_at(4, *settings, "run.dir=run")
    overwrite(vae := min(Path("moved/vae").glob("*.safetensors")), at=0.7, data=b"\0")
    with pytest.raises(UserError, match=f"{vae}, of model.pretrained, has changed since"):
        train("run", base=settings)


def test_weights_that_the_checkpoint_has_replaced_may_change(project):
    stop_at(2, *TINY, "run.dir=run")
    overwrite(min(Path("base/transformer").glob("*.safetensors")), at=0.7)
    assert train("run", base=TINY).step == 6


@pytest.mark.parametrize("name", ["a[1] {x}", "a${x}", os.fsdecode(b"caf\xe9")])
def test_a_project_works_under_a_folder_with_any_name(name, monkeypatch):
    monkeypatch.chdir(write_clips(Path("clips"), 2).rename(name))
    assert main(["inspect", *SMALL, "data.train=*.mp4"]) == 0
    assert "2 samples" in Path("inspect.html").read_text()
    settings = [*SMALL, "trainer.max_steps=1", f"data.train={Path.cwd()}"]
    assert main(["train", *settings, f"run.dir={Path.cwd()}/run"]) == 0
    assert series("run").keys() == {1}


def test_a_prompt_is_text_and_a_wrong_reference_names_its_key():
    config = videodit.compose(["validation.guidance=2", "validation.negative_prompt=a ${x} b ${"])
    assert config.validation.negative_prompt == "a ${x} b ${"
    assert videodit.compose(["run.dir=a-${seed}", "seed=3"]).run.dir.name == "a-3"
    with pytest.raises(UserError, match=r"run\.dir: .*'sede'.* write \\\$\{"):
        videodit.compose(["run.dir=a-${sede}"])
