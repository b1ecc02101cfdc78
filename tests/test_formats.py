"""What each release stored must open whole, for ever. Never regenerate those fixtures.

`tools/write_fixture.py` wrote each `format-N-project`, under the release that has that format.
"""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import pytest

import videodit
from tests.support.advice import run_advised
from tests.support.pipelines import edit_json
from tests.support.runs import ROOT, listing, series, train
from tests.support.sources import captions
from videodit import UserError
from videodit.config.compose import checked
from videodit.runs.migrate import migrate
from videodit.runs.record import FORMAT, Record
from videodit.runs.settings import run_dir

FIXTURES = ROOT / "tests" / "fixtures"
PROJECTS = sorted(folder.name for folder in FIXTURES.glob("format-*-project"))
EARLIER = ["format-4-project", "format-6-project"]


def moved_here(project, name):
    """Copy a stored project into the working folder, and return what is expected of one run."""
    shutil.copytree(FIXTURES / project, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())[name]


@pytest.mark.parametrize("folder", ["shards", "encoded"])
def test_version_1_shards_open(folder):
    expected = {f"clip{n}.mp4": f"clip number {n}" for n in range(3)}
    assert captions(FIXTURES / "format-1" / folder) == expected


@pytest.mark.parametrize("folder", [*EARLIER, "format-4"])
def test_an_earlier_record_gains_every_field_and_every_setting(folder):
    names = ("checkpoint.json", "videodit.json")
    files = [file for name in names for file in (FIXTURES / folder).rglob(name)]
    assert len(files) > 3
    for file in files:
        record = migrate(json.loads(file.read_text()), str(file))
        assert record["format_version"] == FORMAT
        assert {field.name for field in fields(Record)} <= record.keys()
        assert checked(record["config"]).model_dump(mode="json") == record["config"]


@pytest.mark.parametrize("version", [1, 2, 3, 5])
def test_a_format_that_no_release_wrote_is_refused(version):
    shutil.copytree(FIXTURES / "format-4/packed", "packed")
    edit_json(Path("packed/videodit.json"), format_version=version)
    with pytest.raises(UserError, match=f"format version {version}, which no release"):
        videodit.load("packed")


@pytest.mark.parametrize("project", PROJECTS)
@pytest.mark.parametrize(
    "name", ["lora", "ltx2", "sharded", pytest.param("qat", marks=pytest.mark.ci)]
)
def test_a_stored_run_samples_as_it_did_and_its_command_continues_it(project, name, capsys):
    expected, folders = moved_here(project, name), listing("runs")
    for source, spread in expected["spreads"].items():
        pixels = videodit.load(source).sample("a clip").pixels
        assert pixels.float().std().item() == pytest.approx(spread, rel=1e-3)

    config = videodit.compose([*expected["overrides"], "callbacks.export=null"])
    if (project, name) == ("format-4-project", "ltx2"):
        with pytest.raises(UserError, match="not Lightricks' forward pass") as refusal:
            videodit.train(config)
        run_advised(refusal.value, "To continue")
    else:
        assert videodit.train(config).dir == Path(expected["dir"]).absolute()
    assert "resuming from step 2" in capsys.readouterr().out
    assert list(series(expected["dir"]).values()) == pytest.approx(expected["losses"], rel=1e-3)
    assert listing("runs") == folders


@pytest.mark.ci
@pytest.mark.parametrize("project", EARLIER)
def test_an_earlier_run_says_what_it_keeps_and_keeps_it_on_every_launch(project, capsys):
    expected = moved_here(project, "sharded")
    config = videodit.compose([*expected["overrides"], "callbacks.export=null"])
    for _ in range(2):
        assert videodit.train(config).dir == Path(expected["dir"]).absolute()
        assert "keeps precision.rotate=false. The default is true" in capsys.readouterr().out


@pytest.mark.parametrize("change", ["precision.rotate=true", "optim.lr=0.02", "no optim.lr"])
def test_a_command_that_differs_in_what_the_user_sets_or_set_leaves_an_earlier_run_alone(change):
    expected = moved_here("format-6-project", "sharded")
    overrides = [text for text in expected["overrides"] if not text.startswith("optim.lr=")]
    overrides += [] if change == "no optim.lr" else ["optim.lr=0.01", change]
    assert not Path(run_dir(videodit.compose(overrides))).exists()


def test_an_earlier_run_is_found_when_its_caption_column_must_now_be_named():
    expected = moved_here("format-6-project", "lora")
    config = videodit.compose([*expected["overrides"], "data.caption_column=text"])
    assert run_dir(config) == Path(expected["dir"]).absolute()


def test_a_new_run_names_the_earlier_one_that_it_nearly_is(capsys):
    expected = moved_here("format-4-project", "sharded")
    changes = ["trainer.max_steps=1", "precision.rotate=false", "callbacks.export=null"]
    videodit.train(videodit.compose([*expected["overrides"], *changes]))
    assert f"{expected['dir']} has trainer.max_steps=4" in capsys.readouterr().out


def test_an_earlier_lora_under_nvfp4_goes_on_rounding_its_merged_weight():
    run = Path(moved_here("format-6-project", "lora")["dir"])
    stored = json.loads(next(run.glob("checkpoints/*/checkpoint.json")).read_text())
    stored["config"]["precision"] = videodit.compose(["precision=nvfp4_qat"]).precision.model_dump(
        mode="json"
    )
    assert migrate(stored, str(run))["config"]["adapter"]["rounding"] == "merged"


def test_a_version_4_distillation_resumes_inside_its_cycle_and_its_packed_export_samples():
    fixtures = FIXTURES / "format-4"
    expected = json.loads((fixtures / "expected.json").read_text())
    shutil.copytree(fixtures / "run", "run")
    data = f"data.train={FIXTURES / 'format-1/encoded'}"
    train("run", data, "trainer.max_steps=6", base=expected["overrides"])
    for key, losses in expected["losses"].items():
        assert list(series("run", key).values()) == pytest.approx(losses, rel=1e-3)
    pixels = videodit.load(fixtures / "packed").sample("a clip").pixels
    assert pixels.float().std().item() == pytest.approx(expected["spread"], rel=1e-3)


def test_version_3_shards_keep_their_cuts_and_a_kept_adapter_samples():
    fixtures = FIXTURES / "shards-3"
    expected = json.loads((fixtures / "expected.json").read_text())
    for folder in ("shards", "encoded"):
        train(folder, f"data.train={fixtures / folder}", base=expected["overrides"])
        assert list(series(folder).values()) == pytest.approx(expected["losses"], rel=1e-3)
    pixels = videodit.load(fixtures / "run/adapters/step-000004").sample("ohwx").pixels
    assert pixels.float().std().item() == pytest.approx(expected["spread"], rel=1e-3)
