"""Short training runs, in this process or in a forked one."""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch
from lightning.pytorch import Callback

import videodit
from videodit.cli.main import main

ROOT = Path(__file__).parents[2]
SHORT = [
    "data.frames=5", "data.height=32", "data.width=32", "trainer.max_steps=6", "log.every=1",
    "validation.every=0", "validation.steps=2", "checkpoint.every=2", "optim.warmup_steps=2",
    "trainer.accelerator=cpu",
]  # fmt: skip
SMALL = [*SHORT, "model.layers=2", "model.heads=2", "model.head_dim=16", "model.ffn_dim=32"]
QAT = ["precision=nvfp4_qat", "precision.start=0"]


def train(run_dir, *overrides, base=SMALL):
    return videodit.train(videodit.compose([*base, f"run.dir={run_dir}", *overrides]))


def rows(run_dir):
    return [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]


def series(run_dir, key="train/loss"):
    """By step, having checked that no step has the key twice."""
    pairs = [(row["step"], row[key]) for row in rows(run_dir) if key in row]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def train_in_child(*overrides):
    """The exit code of `videodit train`. The fork server has imported torch but never used it."""
    # Where there is a GPU, importing diffusers can start CUDA, which does not survive a fork.
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    context.set_forkserver_preload(
        ["videodit.training.run", "diffusers.models.transformers.transformer_wan"]
    )
    child = context.Process(target=_child, args=(overrides, dict(os.environ), Path.cwd()))
    child.start()
    child.join(300)
    child.kill()
    return child.exitcode


def _child(overrides, environment, folder):
    os.environ.update(environment)
    os.chdir(folder)
    sys.exit(main(["train", *overrides]))


def signal_at(step, name="SIGKILL", moment="after_step"):
    target = "tests.support.runs.Signal"
    return f"+callbacks.signal={{_target_: {target}, step: {step}, name: {name}, moment: {moment}}}"


class Signal(Callback):
    """Signals its own process after a step, or in the middle of that step's checkpoint."""

    def __init__(self, step, name, moment):
        self.step, self.number, self.moment = step, signal.Signals[name], moment

    def on_train_batch_start(self, trainer, module, batch, index):
        if self.moment == "mid_save" and module.step + 1 == self.step:
            parts = module.checkpoint_parts
            module.checkpoint_parts = lambda: parts() | {"last": self._signal_when_read()}

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if self.moment == "after_step" and module.step == self.step:
            signal.raise_signal(self.number)

    def _signal_when_read(self):
        yield signal.raise_signal(self.number)
