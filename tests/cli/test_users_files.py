"""No command deletes or overwrites a user's file, or takes its own output for data."""

import shutil
from pathlib import Path

import pytest
from lightning.pytorch import Callback

import videodit
from tests.support.damage import add_foreign, has_foreign, tree
from tests.support.runs import ROOT, SMALL, callback, listing, train
from tests.support.sources import captions
from tests.support.videos import write_clips
from videodit.cli.main import main
from videodit.runs.saved import SavedModel

pytestmark = pytest.mark.ci


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(tmp_path_factory.mktemp("trained"), "trainer.max_steps=4").dir


@pytest.fixture(autouse=True)
def own_copy(trained, scratch_directory):
    shutil.copytree(trained, "run")


def refused(capsys, *words):
    before = tree(".")
    assert main(words) == 2
    assert tree(".") == before
    return capsys.readouterr().err


def test_training_on_keeps_the_users_files_in_the_export_the_checkpoints_and_the_videos():
    places = ["run/export", "run/checkpoints/step-000002", "run/videos/step-000099"]
    for place in places:
        add_foreign(place)
    assert main(["sample", "run", "--prompt", "a", "--out", "run/export/a.mp4"]) == 0
    train("run", "trainer.max_steps=8", "checkpoint.keep=1")
    assert all(map(has_foreign, places))
    assert Path("run/export/a.mp4").exists()
    assert listing(places[1]) == [".git", "NOTES.md", "transformer"]
    assert SavedModel.open("run").record.step == 8


def test_force_replaces_an_export_by_another_format_and_keeps_the_users_files():
    assert main(["export", "run", "out"]) == 0
    add_foreign("out")
    assert main(["export", "run", "out", "--force", "--format", "comfyui"]) == 0
    assert has_foreign("out")
    assert listing("out/transformer") == ["mine.safetensors"]
    assert not Path("out/scheduler").exists()


def test_an_export_of_the_first_release_is_replaced_by_the_names_of_its_files():
    shutil.copytree(ROOT / "tests/fixtures/format-4/packed", "out")
    add_foreign("out")
    assert main(["export", "run", "out", "--force"]) == 0
    assert has_foreign("out")
    assert not Path("out/transformer/model.safetensors").exists()


def test_force_takes_neither_the_folder_of_its_run_nor_a_runs_own_weights(capsys):
    assert main(["export", "run", "ex"]) == 0
    train("ex/finetune", "init_from=ex", "trainer.max_steps=2")
    assert "holds weights that" in refused(capsys, "export", "ex/finetune", "ex", "--force")
    for source, out in [
        ("ex/finetune", "run/export"),
        ("run/checkpoints/step-000002", "run/export"),
        ("run", "run/checkpoints/step-000009"),
    ]:
        assert "belongs to that run" in refused(capsys, "export", source, out, "--force")
    assert main(["export", "run", "run/export", "--force", "--dtype", "bf16"]) == 0


@pytest.mark.parametrize(
    "words",
    [
        ["inspect", *SMALL, "--out", "a.csv"],
        ["plan", *SMALL, "--json", "a.json"],
        ["sample", "run", "--prompt", "a", "--force", "--out", "a.mp4"],
        ["sample", "run", "--prompt", "a", "--frames", "1", "--force", "--out", "a.png"],
        ["export", "run", "--format", "comfyui", "--force", "a.safetensors"],
    ],
    ids=lambda words: words[-1],
)
def test_a_command_replaces_its_own_file_and_never_the_users(words, capsys):
    if words[0] == "export":
        words = [*words[:2], words[-1], *words[2:-1]]
    file = Path(next(word for word in words if word.startswith("a.")))
    file.write_text("video,caption")
    assert file.name in refused(capsys, *words)
    file.unlink()
    assert [main(words), main(words)] == [0, 0]
    assert listing(".") == [file.name, "run"]


def test_a_users_report_json_is_no_report(capsys):
    Path("out").mkdir()
    Path("out/report.json").write_text("{}")
    assert "not an empty" in refused(capsys, "compare", "run", "run", "--out", "out", "--force")


class Exporting(Callback):
    """Holds the checkpoint of step 2 as an export does, until the run ends."""

    def on_train_start(self, trainer, module):
        self.saved = SavedModel.open("run/checkpoints/step-000002")
        self.held = self.saved.held()
        self.held.__enter__()

    def on_train_end(self, trainer, module):
        assert all(read().numel() for read in self.saved.weights("transformer").values())
        self.held.__exit__(None, None, None)


def test_a_live_run_does_not_prune_the_checkpoint_that_is_being_exported():
    train("run", "trainer.max_steps=6", "checkpoint.keep=1", callback(Exporting))
    assert listing("run/checkpoints") == ["step-000002", "step-000006"]
    train("run", "trainer.max_steps=8", "checkpoint.keep=1")
    assert listing("run/checkpoints") == ["step-000008"]


@pytest.mark.parametrize("run_dir", ["runs/a", "."])
def test_runs_and_samples_inside_the_dataset_are_no_data_unless_named(run_dir, monkeypatch):
    monkeypatch.chdir(write_clips(Path("clips"), 2))
    before = captions(".")
    settings = ["data.train=.", "data.allow_empty_captions=true", "validation.every=2"]
    train(run_dir, *settings, "trainer.max_steps=2")
    sample = videodit.load(run_dir).sample("a")
    for file in ("loose.mp4", "samples/a.mp4"):
        sample.save(file)
    assert captions(".") == before
    assert train(run_dir, *settings, "trainer.max_steps=4").step == 4

    for named in ("samples", f"{run_dir}/videos/step-000002"):
        config = videodit.compose([*SMALL, *settings[1:], f"data.train={named}"])
        assert len(videodit.VideoDataModule(config).sources[0]) == len(listing(named))
    Path("loose.txt").write_text("chosen")
    assert captions(".") == before | {"loose.mp4": "chosen"}
