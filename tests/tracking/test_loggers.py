import io
import json
import struct
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger
from PIL import Image

from tests.support.runs import series, signal_at, train
from videodit import UserError
from videodit.core import imports

VALIDATE = "validation.every=3"


def wandb_records(path):
    """An offline run's log: 32 KiB blocks of chunks, each with a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pending = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (room := -position % 32768) < 7:
            position += room
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def test_wandb_gets_the_metrics_and_videos_under_one_id_across_a_resume():
    settings = ["logger=wandb", "logger.mode=offline", "logger.project=p", "logger.name=my run, 1"]
    train("run", *settings, VALIDATE, "trainer.max_steps=3")
    train("run", *settings, VALIDATE)
    records = [
        r for log in sorted(Path("run/wandb").glob("offline-*/*.wandb")) for r in wandb_records(log)
    ]
    runs = {(r.run.project, r.run.display_name, r.run.run_id) for r in records if r.HasField("run")}
    assert runs == {("p", "my run, 1", Path("run/wandb-id").read_text())}
    history = [
        {
            item.key or "/".join(item.nested_key): json.loads(item.value_json)
            for item in r.history.item
        }
        for r in records
    ]
    for key in ("train/loss", "val/ms_ssim"):
        logged = {row["trainer/global_step"]: row[key] for row in history if key in row}
        assert logged == series("run", key)
    assert sum("val/video/00/path" in row for row in history) == 3
    assert list(Path("run/wandb").glob("offline-*/files/media/**/*.mp4"))


def test_wandb_is_told_that_a_signalled_run_was_preempted():
    with pytest.raises(SystemExit):
        train("run", "logger=wandb", "logger.mode=offline", signal_at(2, "SIGUSR1"))
    (log,) = Path("run/wandb").glob("offline-*/*.wandb")
    assert any(record.HasField("preempting") for record in wandb_records(log))


def test_a_resumed_job_outlives_an_outage_of_wandb_and_bounds_its_uploads(monkeypatch, capsys):
    import wandb

    def init(real=wandb.init, **options):
        if options["mode"] == "online":
            raise wandb.errors.CommError("unreachable")
        assert options["settings"].finish_timeout == 30
        return real(**options)

    monkeypatch.setattr(wandb, "init", init)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    with pytest.raises(UserError, match="W&B did not start"):
        train("run", "logger=wandb", "logger.mode=online")
    train("run", "logger=wandb", "logger.mode=offline", "trainer.max_steps=3")
    assert train("run", "logger=wandb", "logger.mode=online").step == 6
    assert "logs offline" in "".join(capsys.readouterr())


def test_disabled_wandb_writes_nothing():
    train("run", "logger=wandb", "logger.mode=disabled")
    assert not list(Path("run").glob("wandb*"))


def test_tensorboard_gets_the_metrics_and_an_animation():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train("run", "logger=tensorboard", VALIDATE)
    events = EventAccumulator("run/tensorboard").Reload()
    assert {e.step: e.value for e in events.Scalars("train/loss")} == pytest.approx(series("run"))
    videos = events.Images("val/video/00")
    assert [video.step for video in videos] == [0, 3, 6]
    assert Image.open(io.BytesIO(videos[0].encoded_image_string)).n_frames == 5


def test_a_failing_logger_is_reported_once_and_stops_nothing(monkeypatch, capsys):
    for method in ("log_hyperparams", "log_metrics", "save", "finalize"):
        monkeypatch.setattr(CSVLogger, method, lambda *arguments, **options: 1 / 0)
    assert train("run", VALIDATE, "logger=csv").step == 6
    assert len(series("run")) == 6
    assert capsys.readouterr().out.count("the logger failed") == 1


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(imports, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install '\.\[wandb\]'"):
        train("run", "logger=wandb")
