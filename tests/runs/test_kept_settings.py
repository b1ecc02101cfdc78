"""A run keeps its settings through its own record, and a refused launch says how to go on."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import videodit
from tests.support.advice import run_advised
from tests.support.runs import SMALL, exported_weights, listing, series, train
from tests.support.videos import write_clips
from videodit import UserError
from videodit.config.identity import training_keys
from videodit.core.spec import merged, nest
from videodit.runs.settings import as_override, run_dir, stages_dir

BRIEF = [*SMALL, "trainer.max_steps=2", "model.layers=1"]
SYNTHETIC = [*BRIEF, "data=synthetic", "callbacks.export=null"]


def launch(*overrides):
    return videodit.train(videodit.compose([*SYNTHETIC, *overrides])).dir


def folder_of(*overrides):
    return run_dir(videodit.compose([*SYNTHETIC, *overrides]))


def as_if_the_default_was(run, key, value):
    """Make a run look as a release with another default would have left it, in another folder."""
    for file in run.glob("checkpoints/*/checkpoint.json"):
        record = merged(json.loads(file.read_text()), nest(f"config.{key}", value))
        record["training_keys"][key] = value
        file.write_text(json.dumps(record | {"checksum": None}))
    return run.rename(run.with_name(run.name[:-8] + "0" * 8))


def test_a_run_keeps_a_default_that_has_changed_and_only_its_own_command_finds_it(capsys):
    run = as_if_the_default_was(launch("seed=1"), "optim.max_grad_norm", 0.25)
    assert launch("seed=1") == run
    assert "This run keeps optim.max_grad_norm=0.25. The default is 1" in capsys.readouterr().out
    assert folder_of("seed=1", "optim.max_grad_norm=0.25") == run
    others = [[], ["seed=2"], ["seed=1", "optim.max_grad_norm=1"], ["seed=1", "precision=fp32"]]
    assert len({run, *(folder_of(*overrides) for overrides in others)}) == 5

    spelled = launch("seed=1", "optim.max_grad_norm=1")
    assert (folder_of("seed=1"), folder_of("seed=1", "optim.max_grad_norm=1")) == (run, spelled)


@pytest.mark.ci
def test_a_spelled_out_auto_finds_its_run_after_a_move(monkeypatch):
    write_clips(Path("p/clips"), 1)
    monkeypatch.chdir("p")
    settings = [*BRIEF, "data.train=clips", "data.hold_out=auto", "callbacks.export=null"]
    name = videodit.train(videodit.compose(settings)).dir.name
    monkeypatch.chdir(shutil.copytree(".", "../q"))
    assert run_dir(videodit.compose(settings)).name == name


def test_a_setting_that_the_user_has_dropped_is_not_kept():
    run = launch("precision=fp32", "optim.lr=0.5")
    for overrides in (["precision=fp32"], ["optim.lr=0.5"]):
        assert folder_of(*overrides) != run
        with pytest.raises(UserError, match="other settings"):
            launch(*overrides, f"run.dir={run}")


def test_a_record_decides_no_class_and_no_location():
    run = as_if_the_default_was(launch(), "optim._target_", "torch.optim.Adam")
    with pytest.raises(UserError, match=r"optim\._target_: was torch\.optim\.Adam,"):
        launch(f"resume={run}", "run.dir=fork")
    run = as_if_the_default_was(run, "optim._target_", "torch.optim.AdamW")
    run = as_if_the_default_was(run, "init_from", "/elsewhere")
    with pytest.raises(UserError, match="init_from: was /elsewhere"):
        launch(f"resume={run}", "run.dir=fork")


def test_a_default_folder_goes_by_the_function_that_is_trained():
    def folder(*overrides):
        return run_dir(videodit.compose(["model=ltx2", *overrides]))

    assert folder() == folder("model.cross_timestep=gate") != folder("model.cross_timestep=true")


def test_a_second_launch_of_ltx2_names_the_folder_of_the_first():
    settings = [text for text in SYNTHETIC if not text.startswith("model.ffn_dim")]
    config = videodit.compose([*settings, "model=ltx2", "data.frames=9"])
    first = videodit.train(config).dir
    assert videodit.train(config).dir == first and listing("runs") == [first.name]


def test_a_url_that_is_signed_anew_is_the_same_setting():
    a, b = (videodit.compose([f"data.train=https://localhost/a.tar?sig={n}"]) for n in (1, 2))
    assert training_keys(a) == training_keys(b) and run_dir(a) == run_dir(b)


@pytest.mark.ci
def test_stages_that_have_not_begun_tell_folders_apart_until_the_project_moves(monkeypatch):
    def configs_in(root):
        stages = ("first", "second")
        return {name: videodit.compose([*SYNTHETIC, f"run.dir={root / name}"]) for name in stages}

    Path("p").mkdir()
    monkeypatch.chdir("p")
    root = stages_dir("distill-x-00000000", configs_in)
    videodit.train(configs_in(root)["first"])
    assert stages_dir("distill-x-11111111", configs_in) != root
    monkeypatch.chdir(shutil.copytree(".", "../q"))
    assert stages_dir("distill-x-11111111", configs_in) == Path("runs", root.name).absolute()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("data.trigger", "007"),
        ("data.trigger", "null"),
        ("data.default_caption", "it's a, b: ${c}"),
        ("optim.betas", [0.5, 0.25]),
        ("optim.eps", 1e-12),
        ("optim.freeze", None),
    ],
)
def test_a_stored_value_is_printed_as_an_override_that_gives_it_back(key, value):
    config = videodit.compose(["data.train=clips", as_override(key, value)])
    assert training_keys(config)[key] == value


@pytest.mark.ci
def test_a_lora_goes_on_with_more_clips_by_the_printed_command():
    train("base", base=BRIEF)
    settings = [*BRIEF, "init_from=base", "adapter=lora", f"data.train={write_clips(Path('c'), 1)}"]
    train("run", "optim.lr=0.01", base=settings)
    write_clips(Path("c"), 3, prefix="more")
    with pytest.raises(UserError, match=r"added: more0\.mp4, more1") as refusal:
        train("run", "optim.lr=1e-9", base=settings)
    run_advised(refusal.value, "To train on")
    old, new = (
        load_file(f"{r}/adapters/step-000002/adapter.safetensors") for r in ("run", "run-2")
    )
    assert all(torch.allclose(new[name], old[name], atol=1e-6) for name in old)


@pytest.mark.ci
def test_both_commands_that_a_changed_setting_prints_run():
    train("run", "optim.lr=0.01", base=BRIEF)
    with pytest.raises(UserError) as refusal:
        train("run", "optim.lr=1e-9", "trainer.max_steps=3", base=BRIEF)
    run_advised(refusal.value, "To train on")
    assert torch.allclose(
        exported_weights("run-2/export"), exported_weights("run/export"), atol=1e-6
    )
    run_advised(refusal.value, "To continue")
    assert list(series("run")) == [1, 2, 3]


def test_changed_clips_are_named_and_the_advice_leads_out_of_a_fork_too():
    clips = write_clips(Path("clips"), 3)
    settings = [*BRIEF, "data.train=clips", "callbacks.export=null"]
    train("run", base=settings)
    (clips / "clip0.txt").write_text("another caption")
    for suffix in ("mp4", "txt"):
        (clips / f"clip1.{suffix}").rename(clips / f"new.{suffix}")
    named = r"(?s)recaptioned: clip0\.mp4.*added: new\.mp4.*removed: clip1\.mp4"
    with pytest.raises(UserError, match=named):
        train("run", base=settings)
    with pytest.raises(UserError, match=named) as refusal:
        train("fork", "resume=run", base=settings)
    assert f"run.dir={Path('fork').absolute()}" in run_advised(refusal.value, "To train on")
    assert list(series("fork")) == [1, 2]
