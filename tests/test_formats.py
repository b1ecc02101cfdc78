"""Files of each released format version must open, whole, for ever. Never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from diffusers import WanTransformer3DModel
from lightning.pytorch.callbacks import EarlyStopping

import videodit
from tests.support.runs import PLAIN, ROOT, exported_weights, series, train
from tests.support.sources import captions
from videodit.cli.main import main

FIXTURES = ROOT / "tests" / "fixtures" / "format-1"
SETTINGS = json.loads((FIXTURES / "expected.json").read_text())["overrides"]


@pytest.mark.parametrize("folder", ["shards", "encoded"])
def test_version_1_shards_open(folder):
    assert captions(FIXTURES / folder) == {f"clip{n}.mp4": f"clip number {n}" for n in range(3)}


def test_a_version_1_checkpoint_resumes_with_the_same_samples_and_losses(capsys):
    expected = json.loads((FIXTURES / "expected.json").read_text())
    shutil.copytree(FIXTURES / "run", "run")
    assert WanTransformer3DModel.from_pretrained("run/export/transformer").config.num_layers == 1
    train(
        "run",
        f"data.train={FIXTURES / 'encoded'}",
        "trainer.max_steps=6",
        base=[*SETTINGS, *PLAIN],
    )
    assert "resuming from step 2" in capsys.readouterr().out
    assert list(series("run", "data/keys").values()) == expected["keys"]
    assert list(series("run").values()) == pytest.approx(expected["losses"], rel=1e-4)
    assert Path("run/checkpoints/step-000006").is_dir()


def test_a_version_3_adapter_resumes_and_its_packed_export_samples():
    fixtures = FIXTURES.with_name("format-3")
    expected = json.loads((fixtures / "expected.json").read_text())
    shutil.copytree(fixtures / "run", "run")
    data = f"data.train={FIXTURES / 'encoded'}"
    train("run", data, "trainer.max_steps=4", base=expected["overrides"])
    assert list(series("run").values()) == pytest.approx(expected["losses"], rel=1e-3)
    for export in ("packed", "comfyui.safetensors"):
        pixels = videodit.load(fixtures / export).sample("a clip").pixels
        assert pixels.float().std().item() == pytest.approx(expected["spread"], rel=1e-3)


def test_a_sharded_version_2_checkpoint_resumes_in_one_process_and_exports():
    fixtures = FIXTURES.with_name("format-2")
    expected = json.loads((fixtures / "expected.json").read_text())
    shutil.copytree(fixtures / "run", "run")
    assert main(["export", "run", "out"]) == 0
    assert torch.equal(exported_weights("out"), exported_weights("run/export"))
    data = f"data.train={FIXTURES / 'encoded'}"
    train("run", data, "trainer.max_steps=6", base=expected["overrides"])
    assert list(series("run").values()) == pytest.approx(expected["losses"], rel=1e-4)
    assert exported_weights("run/export").norm() == pytest.approx(expected["norm"], rel=1e-5)


def test_a_version_4_distillation_resumes_inside_its_cycle_and_its_packed_export_samples():
    fixtures = FIXTURES.with_name("format-4")
    expected = json.loads((fixtures / "expected.json").read_text())
    shutil.copytree(fixtures / "run", "run")
    data = f"data.train={FIXTURES / 'encoded'}"
    train("run", data, "trainer.max_steps=6", base=expected["overrides"])
    for key, losses in expected["losses"].items():
        assert list(series("run", key).values()) == pytest.approx(losses, rel=1e-3)
    pixels = videodit.load(fixtures / "packed").sample("a clip").pixels
    assert pixels.float().std().item() == pytest.approx(expected["spread"], rel=1e-3)


def test_a_version_5_run_that_stopped_early_stays_so_and_trains_on_with_its_callbacks_state():
    fixtures = FIXTURES.with_name("format-5")
    expected = json.loads((fixtures / "expected.json").read_text())
    shutil.copytree(fixtures / "run", "run")
    *settings, stopping = [f"data.train={FIXTURES / 'encoded'}", *expected["overrides"]]
    assert train("run", stopping, base=settings).step == expected["stopped_at"] == 3

    another = EarlyStopping("val/loss", min_delta=100)
    result = videodit.train(videodit.compose([*settings, "run.dir=run"]), callbacks=another)
    assert (result.step, another.wait_count, another.best_score) == (4, 3, expected["best"])
    assert list(series("run").values()) == pytest.approx(expected["losses"][:4], rel=1e-3)
    pixels = videodit.load(fixtures / "packed").sample("a clip").pixels
    assert pixels.float().std().item() == pytest.approx(expected["spread"], rel=1e-3)


def test_a_version_6_run_resumes_on_version_2_shards_and_its_packed_export_samples():
    fixtures = FIXTURES.with_name("format-6")
    expected = json.loads((fixtures / "expected.json").read_text())
    for folder in ("shards", "encoded"):
        assert captions(fixtures / folder) == {f"clip{n}.mp4": f"clip number {n}" for n in range(3)}
    shutil.copytree(fixtures / "run", "run")
    train("run", f"data.train={fixtures / 'encoded'}", base=expected["overrides"])
    assert list(series("run").values()) == pytest.approx(expected["losses"], rel=1e-3)
    pixels = videodit.load(fixtures / "packed").sample("a clip").pixels
    assert pixels.float().std().item() == pytest.approx(expected["spread"], rel=1e-3)


def test_version_3_shards_keep_their_cuts_and_a_kept_adapter_samples():
    fixtures = FIXTURES.with_name("shards-3")
    expected = json.loads((fixtures / "expected.json").read_text())
    for folder in ("shards", "encoded"):
        train(folder, f"data.train={fixtures / folder}", base=expected["overrides"])
        assert list(series(folder).values()) == pytest.approx(expected["losses"], rel=1e-3)
    pixels = videodit.load(fixtures / "run/adapters/step-000004").sample("ohwx").pixels
    assert pixels.float().std().item() == pytest.approx(expected["spread"], rel=1e-3)
