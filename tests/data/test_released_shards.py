"""Tars that the two releases wrote, each in the folder of its commit. Never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.runs import ROOT, train
from tests.support.sources import open_source
from tests.support.videos import numbers
from videodit import UserError
from videodit.media.frames import View

FIXTURES = ROOT / "tests/fixtures"


def seen(clip):
    if hasattr(clip, "pixels"):
        return numbers(clip.pixels)
    return pytest.approx(clip.latents["video"].float().norm().item(), abs=1e-3)


@pytest.mark.parametrize("folder", ["shards", "encoded"])
@pytest.mark.parametrize("commit", ["eb5688f", "7943c94"])
def test_released_tars_give_the_samples_and_fingerprint_that_they_gave_then(commit, folder):
    fixtures = FIXTURES / f"shards-{commit}"
    expected = json.loads((fixtures / "expected.json").read_text())
    source = open_source(fixtures / folder, "data.overlap=false", base=expected["overrides"])
    clips = [sample.read(View()) for sample in source.samples()]
    assert expected[folder] == {
        "fingerprint": source.stats.fingerprint,
        "skipped": [skip.name for skip in source.skips()],
        "samples": [[clip.name, clip.caption, seen(clip)] for clip in clips],
    }


def test_a_first_format_index_keeps_knowing_that_its_masks_are_inverted():
    source = open_source(FIXTURES / "shards-eb5688f/masked")
    (short,) = (sample for sample in source.samples() if sample.name == "short.mp4")
    assert short.read(View(), ["mask"]).extras["mask.0"].max() < 5  # it was stored white


def test_latents_that_the_first_release_may_have_misread_train_only_on_request():
    shutil.copytree(FIXTURES / "shards-eb5688f/encoded", Path("encoded"))
    with pytest.raises(UserError, match=r"misread.*videodit encode.*data\.allow_stale=true"):
        train("run", "data.train=encoded")
    assert train("run", "data.train=encoded", "data.allow_stale=true", "trainer.max_steps=1").step
