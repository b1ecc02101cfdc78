import os
import random
import signal
import threading
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from tests.support.layouts import LAYOUTS
from tests.support.runs import QAT, callback, exported_weights, listing, series, train
from videodit.core.errors import RunError
from videodit.runs import checkpoints

KILLS, STEPS = 50, 160


class Assassin(Callback):
    """Kills one rank some time after its start-up, its first step or its first save has begun."""

    def __init__(self, moment, delay, rank):
        self.moment, self.rank = moment, rank
        self.timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))
        self.arm("start")
        write = checkpoints._write_share
        checkpoints._write_share = lambda *arguments: self.arm("save") or write(*arguments)

    def arm(self, moment):
        if (moment, torch.distributed.get_rank()) == (self.moment, self.rank):
            self.moment = None
            self.timer.start()

    def on_train_batch_start(self, *arguments):
        self.arm("step")

    def on_train_end(self, *arguments):
        threading.Event().wait(10)  # on a fast machine, the timer must still get its turn


def newest_step():
    saved = Path("run/checkpoints").glob("step-*")
    return max((int(path.name[5:]) for path in saved), default=0)


@pytest.mark.long
def test_a_run_killed_at_fifty_random_moments_loses_nothing(shared):
    settings = [*shared, *QAT, *LAYOUTS["fsdp"], f"trainer.max_steps={STEPS}", "checkpoint.every=1"]
    settings += ["checkpoint.keep=1", "checkpoint.best=null", "data.keep_encoded=0"]
    train("unbroken", base=settings)
    chance, in_saves, saved = random.Random(0), 0, 0
    for _ in range(KILLS):
        moment, longest = chance.choice([("start", 1.0), ("step", 2.0), ("save", 0.03)])
        killer = callback(
            Assassin, moment=moment, delay=chance.uniform(0, longest), rank=chance.randrange(2)
        )
        background = f"checkpoint.asynchronous={chance.random() < 0.5}"
        with pytest.raises(RunError, match="killed by SIGKILL"):
            train("run", killer, background, base=settings)
        in_saves += any(Path("run/checkpoints").glob(".unfinished-*"))
        assert newest_step() >= saved
        saved = newest_step()
    print(f"{in_saves} of {KILLS} kills left a save unfinished, and step {saved} was reached")
    assert in_saves >= 5
    assert saved >= 5

    train("run", base=settings)
    for key in ("train/loss", "train/lr", "train/grad_norm", "data/keys", "val/ms_ssim"):
        assert series("run", key) == series("unbroken", key)
    assert torch.equal(exported_weights("run/export"), exported_weights("unbroken/export"))
    for folder in (".", "checkpoints", "videos"):
        assert listing(f"run/{folder}") == listing(f"unbroken/{folder}")
