"""Five commands, each stopped at forty random moments, must end as if nothing had happened."""

import os
import random
import re
import shutil
import signal
import time
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from tests.support.damage import add_foreign, has_foreign, tree
from tests.support.runs import QAT, SMALL, exit_code, series, start_command, train, wait_for
from tests.support.videos import write_clips

STOPS = 40
SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGKILL", "SIGKILL"]
TRAINING = [*SMALL, *QAT, "data.train=clips", "data.keep_encoded=0", "data.num_workers=1"]
TRAINING += ["run.dir=work/out", "validation.every=10", "checkpoint.keep=1", "checkpoint.best=null"]
QUICKLY = ["--effort=quick", "--samples=2", "--seeds=0"]

# The command, one that leaves an earlier output in its place, and where the user has files.
COMMANDS = {
    "train": (
        ["train", *TRAINING, "trainer.max_steps=30"],
        ["train", *TRAINING, "trainer.max_steps=1"],
        "work/out/export",
    ),
    "pack": (["pack", "clips", "work/out", "--shard-mib=0.01"], None, "work"),
    "encode": (
        ["encode", *SMALL, "data.train=clips", "--out=work/out"],
        ["encode", *SMALL, "data.train=clips", "data.height=16", "--out=work/out"],
        "work/out",
    ),
    "export": (
        ["export", "source", "work/out", "--format=nvfp4", "--force"],
        ["export", "source", "work/out"],
        "work/out",
    ),
    "quantize": (
        ["quantize", "source", "work/out", *QUICKLY, "--force"],
        ["export", "source", "work/out"],
        "work/out",
    ),
}


def begin(closes_pipe):
    reader, writer = os.pipe()
    os.dup2(writer if closes_pipe else os.open(os.devnull, os.O_WRONLY), 1)
    os.close(reader)
    Path("begun").touch()


def start(words, closes_pipe=False):
    Path("begun").unlink(missing_ok=True)
    child = start_command(*words, prepare=partial(begin, closes_pipe))
    wait_for(Path("begun").exists)
    return child


def outcome(name):
    """All files, hidden ones too. Of those that hold times, only the names and the losses."""
    timed = r"(metrics\.jsonl|checkpoint\.json|records/[\w-]+\.json)$"
    files = {n: None if re.search(timed, n) else data for n, data in tree("work").items()}
    return files | {"losses": series("work/out") if name == "train" else None}


@pytest.mark.long
@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_that_is_stopped_at_random_ends_with_the_same_bytes(name):
    words, earlier, users = COMMANDS[name]
    write_clips(Path("clips"), 6)
    for number in range(60 if name in ("pack", "encode") else 0):
        for suffix in ("mp4", "txt"):
            shutil.copy(f"clips/clip{number % 6}.{suffix}", f"clips/copy{number}.{suffix}")
    train("source", *QAT)
    assert earlier is None or exit_code(start(earlier)) == 0
    add_foreign(users)
    shutil.copytree("work", "before")

    child, began = start(words), time.monotonic()
    assert exit_code(child) == 0
    seconds, expected = time.monotonic() - began, outcome(name)

    chance, stops = random.Random(name), Counter()
    while stops.total() < STOPS:
        shutil.rmtree("work")
        shutil.copytree("before", "work")
        if name == "pack" and chance.random() < 0.5:
            Path("work/out").mkdir()
        for _ in range(min(5, STOPS - stops.total())):
            number = signal.Signals[chance.choice(SIGNALS)]
            child = start(words, closes_pipe=chance.random() < 0.5)
            child.join(chance.uniform(0, seconds))
            if child.exitcode is None:
                os.kill(child.pid, number)
            status = exit_code(child)
            is_packed = name == "pack" and Path("work/out/shard-000000.tar").exists()
            assert status in (0, -number, 128 + number)
            assert has_foreign(users)
            stops[number.name] += status != 0
            if status == 0 or is_packed:
                break
        status = exit_code(start(words))
        assert status == 0 or (status == 2 and name == "pack")  # it had got that far
        assert outcome(name) == expected
    print(f"{name}, which takes {seconds:.1f} s, was stopped by {dict(stops)}")
