"""Run folders on S3 and GCS servers that these tests start on the loopback interface."""

import errno
import fcntl
import os
import signal
import uuid
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch import Callback

import videodit
from tests.support.layouts import LAYOUTS, assert_same_training
from tests.support.runs import (
    SMALL,
    callback,
    exported_weights,
    listing,
    series,
    signal_at,
    train,
    train_in_child,
)
from tests.support.servers import gcs_server, start_s3
from videodit import UserError
from videodit.cli.main import main
from videodit.core.errors import RunError
from videodit.core.signals import Stopped
from videodit.files import locks, run_lock
from videodit.files.store import Store


@pytest.fixture(autouse=True)
def quick_lease(monkeypatch):
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.1)


@pytest.fixture
def bucket(request, monkeypatch):
    if getattr(request, "param", "s3") == "gs":
        with gcs_server(monkeypatch, "runs"):
            yield "gs://runs"
    else:
        server, _ = start_s3(monkeypatch, name := uuid.uuid4().hex)  # moto's state is global
        yield f"s3://{name}"
        server.shutdown()


def download(url):
    store = fsspec.filesystem(url.partition(":")[0])
    store.invalidate_cache()
    for path in store.find(url):
        copy = Path("copy", path.removeprefix(f"{url.partition('://')[2]}/"))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(store.cat_file(path))
    return Path("copy")


@pytest.mark.parametrize("bucket", ["s3", pytest.param("gs", marks=pytest.mark.ci)], indirect=True)
@pytest.mark.ci
def test_a_run_in_a_bucket_survives_a_kill_and_a_move_to_another_machine(
    bucket, shared, one_process, monkeypatch, tmp_path, capsys
):
    url = f"{bucket}/team/run"
    killed = train_in_child(*shared, f"run.dir={url}", signal_at(4, moment="mid_save"))
    assert killed == -signal.SIGKILL
    monkeypatch.setenv("VIDEODIT_CACHE", str(tmp_path / "another-machine"))
    assert train(url, base=shared).dir == url
    log = capsys.readouterr().out
    assert "resuming from step 2" in log
    assert f"{url}/videos/step-000006/00-clip0.mp4" in log
    assert_same_training(download(url), one_process, tolerance=1e-12)
    files = ["checkpoints", "config.yaml", "export", "index.html", "metrics.jsonl", "videos"]
    assert listing("copy") == sorted([*files, "data.json", "records"])
    assert Path("copy/index.html").read_text().count("<video") == 6  # also those of before the move
    assert listing("copy/checkpoints") == ["step-000004", "step-000006"]

    assert main(["export", url, "out"]) == 0
    assert torch.equal(exported_weights("out"), exported_weights("copy/export"))
    train(url, base=shared)
    assert "finished earlier" in capsys.readouterr().out
    train(url, f"resume={url}/checkpoints/step-000004", base=shared)
    assert "step-000006" in (Store.at(url) / "replaced/1").names()
    assert not {"s3:", "gs:"} & set(listing("."))


@pytest.mark.ci
def test_sharded_ranks_save_to_a_bucket_in_the_background(bucket, shared, one_process):
    url, background = f"{bucket}/run", "checkpoint.asynchronous=true"
    with pytest.raises(Stopped):
        train(url, *LAYOUTS["fsdp"], background, signal_at(3, "SIGTERM"), base=shared)
    train(url, *LAYOUTS["tensor"], background, base=shared)
    assert_same_training(download(url), one_process)


def test_a_missing_bucket_is_a_mistake(bucket):
    with pytest.raises(UserError, match="bucket that does not exist"):
        train("s3://absent/run")


def test_a_second_live_job_is_refused_in_a_bucket(bucket):
    with (
        run_lock.run_lock(Store.at(f"{bucket}/run")),
        pytest.raises(UserError, match="another process"),
    ):
        train(f"{bucket}/run")


class Usurp(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if module.step == 3:
            module.context.folder.store.write(".lease", b"another job's")


def test_a_job_that_has_lost_its_lease_writes_nothing_more(bucket, monkeypatch):
    monkeypatch.setattr(run_lock._Lease, "_keep_beating", lambda self: None)
    with pytest.raises(RunError, match="another job has taken over"):
        train(f"{bucket}/run", callback(Usurp))
    assert listing(download(f"{bucket}/run") / "checkpoints") == ["step-000002"]
    assert list(series("copy")) == [1, 2]


def test_a_file_system_without_locks_gets_a_lease(monkeypatch, tmp_path):
    def unsupported(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "fcntl", unsupported)
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.3)
    with run_lock.run_lock(Store.at(tmp_path / "run")):
        assert main(["train", *SMALL, "run.dir=run"]) == 2
    Path("run/.lease").write_text("a killed job's")
    assert train("run").step == 6


@pytest.mark.ci
def test_a_search_keeps_its_trials_and_results_in_the_store(bucket):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "optimized_metric=train/loss"]
    (job,) = videodit.sweep([*SMALL, *search, "seed=range(9)", f"run.dir={bucket}/s"])
    names = ["optimization_results.yaml", Store.at(job.dir).name, "trials.jsonl"]
    assert Store.at(f"{bucket}/s").names() == names
