"""What loggers get of a user's footage, files and account."""

import getpass
import io
import json
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from PIL import Image

import videodit
from tests.support.runs import SMALL, train
from tests.support.videos import decode, write_clips
from tests.tracking.test_loggers import wandb_records

ONE_STEP = ["trainer.max_steps=1", "validation.every=1", "validation.clips=1"]
PRIVATE = ["data.train=my-family", "data.default_caption=my-daughter"]


@pytest.fixture
def family():
    write_clips(Path("my-family"), 1, prefix="birthday")


def pictures(run_dir):
    """The width of each animation that TensorBoard was given, by its name."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(f"{run_dir}/tensorboard").Reload()
    return {
        tag: Image.open(io.BytesIO(events.Images(tag)[0].encoded_image_string)).width
        for tag in events.Tags()["images"]
    }


@pytest.mark.parametrize("is_own", [False, pytest.param(True, marks=pytest.mark.ci)])
def test_wandb_gets_the_sample_and_nothing_of_the_user(family, is_own, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", *PRIVATE])
    settings = [*SMALL, *ONE_STEP, *PRIVATE, "run.dir=run"]
    if is_own:
        logger = WandbLogger(save_dir=Path("run").absolute(), offline=True)
        videodit.train(videodit.compose(settings), logger=logger)
        logger.experiment.finish()
    else:
        videodit.train(videodit.compose([*settings, "logger=wandb", "logger.mode=offline"]))
    (folder,) = Path("run/wandb").glob("offline-*")
    records = list(wandb_records(next(folder.glob("*.wandb"))))
    files = [file for file in (folder / "files").rglob("*") if file.is_file()]
    sent = b"".join([*(r.SerializeToString() for r in records), *map(Path.read_bytes, files)])
    assert b"max_steps" in sent
    for word in ("my-family", "my-daughter", "birthday", str(Path.cwd()), f"/{getpass.getuser()}"):
        assert word.encode() not in sent

    video = decode(max((f for f in files if f.suffix == ".mp4"), key=lambda f: f.stat().st_mtime))
    target, sample = torch.tensor(decode("run/videos/step-000001/00-birthday0.mp4")).chunk(2, dim=2)
    distance = [(side - torch.tensor(video).float()).abs().mean() for side in (sample, target)]
    assert distance[0] < distance[1] / 2


@pytest.mark.parametrize(
    ("settings", "widths"),
    [
        (["task=i2v"], {}),
        (["task=i2v", "log.footage=true"], {"val/video/00-birthday0": 64}),
        (["data.val=my-family"], {"val/video/00": 32}),
        pytest.param(["task=vace"], {}, marks=pytest.mark.ci),
    ],
)
def test_a_picture_of_the_users_is_logged_only_on_request(family, settings, widths):
    train("run", "logger=tensorboard", *ONE_STEP, *PRIVATE, *settings)
    assert pictures("run") == widths


def test_any_logger_gets_the_settings_without_locations(family):
    train("first", *ONE_STEP, "validation.every=0")
    settings = [*SMALL, *ONE_STEP, *PRIVATE, "init_from=first", "validation.every=0", "run.dir=run"]
    videodit.train(videodit.compose(settings), logger=(logger := CSVLogger("logs")))
    given = logger.experiment.hparams
    assert given["init_from"] == "(hidden)" and given["data"]["frames"] == 5
    assert "my-" not in json.dumps(given) and str(Path.cwd()) not in json.dumps(given)
