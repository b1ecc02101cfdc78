"""A URL's signature and password are used to read the data, and are never printed or stored."""

import os
import subprocess
import sys
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import videodit
from tests.support.runs import QAT, SMALL, series
from tests.support.servers import serve
from tests.support.videos import tar_folder, write_clips
from videodit.cli.main import main
from videodit.core.console import warn

SECRET = "s3cr3t"


class Signed(SimpleHTTPRequestHandler):
    def send_head(self):
        return super().send_head() if f"Signature={SECRET}" in self.path else self.send_error(403)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setenv("VIDEODIT_CACHE", str(Path("cache").absolute()))
    tar_folder(Path("clips.tar"), write_clips(Path("clips"), 2))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Signed, directory=Path.cwd())) as server:
        address = serve(server).replace("://", f"://me:{SECRET}@")
        yield f"{address}/clips.tar?Expires=1&Signature={SECRET}"
        server.shutdown()


def leaks(capture):
    """The files, and the output, in whose name or contents the secret is."""
    found = {"output": "".join(capture.readouterr()).encode()}
    assert b"/clips.tar" in found["output"]
    found |= {p: os.fsencode(p) + p.read_bytes() for p in Path().rglob("*") if p.is_file()}
    return [place for place, data in found.items() if SECRET.encode() in data]


def test_a_run_on_a_signed_url_leaves_no_trace_of_it_and_resumes_with_a_new_one(url, capfd):
    def command(url, steps):
        logs = ["logger=wandb", "logger.mode=offline", "log.sample_keys=true", "validation.every=2"]
        data = [f"data.train={url}", f"data.val={url}", f"trainer.max_steps={steps}"]
        return ["train", *SMALL, *QAT, *logs, *data, "run.dir=run", "callbacks.export.formats=null"]

    assert main(command(url, 2)) == 0
    assert main(command(f"{url}2", 3)) == 0
    assert list(series("run")) == [1, 2, 3] and any(Path("cache").rglob("*.json"))
    assert Path("run/export-nvfp4").is_dir() and leaks(capfd) == []


@pytest.mark.ci
def test_a_sweep_over_signed_urls_leaves_no_trace_of_them(url, capfd):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "optimized_metric=train/loss"]
    settings = [*SMALL, "trainer.max_steps=1", f"data.train='{url}','{url}2'"]
    assert main(["train", "-m", *settings, "run.dir=grid"]) == 0
    assert main(["train", "-m", *settings, *search, "run.dir=search"]) == 0
    assert leaks(capfd) == []


@pytest.mark.parametrize(("right", "wrong"), [("clips.tar", "gone.tar"), ("Signature", "Other")])
def test_an_error_in_python_shows_no_signature(url, right, wrong):
    config = videodit.compose([*SMALL, f"data.train={url.replace(right, wrong)}"])
    with pytest.raises(videodit.UserError, match=r"127\.0\.0\.1") as raised:
        videodit.train(config)
    assert SECRET not in "".join(traceback.format_exception(raised.value))


def test_a_warning_outside_any_command_shows_no_signature(capsys):
    warn(f"https://host/a.tar?sig={SECRET} is slow")
    assert capsys.readouterr().out == "warning: https://host/a.tar is slow\n"


def test_the_traceback_of_a_bug_shows_no_signature():
    script = (
        "import sys; from videodit.cli import doctor, main; "
        "doctor.run = lambda options: {}[sys.argv[1]]; main.main(['doctor'])"
    )
    words = [sys.executable, "-c", script, f"https://host/a.tar?sig={SECRET}"]
    ended = subprocess.run(words, capture_output=True, text=True, check=False)
    assert ended.returncode == 1 and ended.stderr.endswith("KeyError: 'https://host/a.tar'\n")
