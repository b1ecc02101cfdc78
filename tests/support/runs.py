"""Short training runs, in this process or in a forked one."""

import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import fsspec.config
import torch
from lightning.pytorch import Callback
from safetensors.torch import load_file

import videodit
from videodit.cli.main import main
from videodit.core import signals
from videodit.files.checksums import digest_of
from videodit.training.train import PRELOAD

ROOT = Path(__file__).parents[2]
SHORT = [
    "data.frames=5", "data.height=32", "data.width=32", "trainer.max_steps=6", "log.every=1",
    "validation.every=0", "validation.steps=2", "checkpoint.every=2", "optim.warmup_steps=2",
    "trainer.accelerator=cpu", "data.demo_clips=1", "callbacks.export.formats=[]",
]  # fmt: skip
SMALL = [*SHORT, "model.layers=2", "model.heads=2", "model.head_dim=16", "model.ffn_dim=32"]
PLAIN = ["precision.damping=0", "precision.backward=unquantized"]
"""As a pretrained model has them."""
QAT = ["precision=nvfp4_qat", "precision.start=0", *PLAIN]


def train(run_dir, *overrides, base=SMALL):
    return videodit.train(videodit.compose([*base, f"run.dir={run_dir}", *overrides]))


def rows(run_dir):
    return [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]


def series(run_dir, key="train/loss"):
    """By step, having checked that no step has the key twice."""
    pairs = [(row["step"], row[key]) for row in rows(run_dir) if key in row]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def exported_weights(folder):
    """All of an export's weights as one vector."""
    weights = load_file(Path(folder, "transformer/diffusion_pytorch_model.safetensors"))
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


def listing(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def callback(kind, **arguments):
    """The override that adds a callback. Its module must be importable in other ranks."""
    fields = {"_target_": f"{kind.__module__}.{kind.__name__}"} | arguments
    listed = ", ".join(f"{key}: {value}" for key, value in fields.items())
    return f"+callbacks.{kind.__name__}_{digest_of(listed)[:4]}={{{listed}}}"


def start_in_child(*overrides, **environment):
    return start_command("train", *overrides, **environment)


def start_command(*words, prepare=None, **environment):
    """Run `videodit`, after `prepare`. The fork server has imported torch but never used it."""
    # Where there is a GPU, importing diffusers can start CUDA, which does not survive a fork.
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    context.set_forkserver_preload(PRELOAD)
    child = context.Process(
        target=_child, args=(words, prepare, os.environ | environment, Path.cwd())
    )
    child.start()
    return child


def exit_code(child):
    child.join(300)
    child.kill()
    return child.exitcode


def train_in_child(*overrides):
    return exit_code(start_in_child(*overrides))


def _child(words, prepare, environment, folder):
    os.environ.clear()
    os.environ.update(environment)
    fsspec.config.set_conf_env(fsspec.config.conf)  # it was imported under another environment
    os.chdir(folder)
    signals.let_through()
    if prepare:
        prepare()
    sys.exit(main(words))


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def signal_at(step, name="SIGKILL", moment="after_step", rank=0):
    return callback(Signal, step=step, name=name, moment=moment, rank=rank)


class Signal(Callback):
    """Signals one rank before a step, after it, or in the middle of that step's checkpoint."""

    def __init__(self, step, name, moment, rank):
        self.step, self.number, self.moment, self.rank = step, signal.Signals[name], moment, rank

    def on_train_batch_start(self, trainer, module, batch, index):
        if module.step + 1 == self.step and trainer.global_rank == self.rank:
            if self.moment == "before_step":
                signal.raise_signal(self.number)
            if self.moment == "mid_save":
                parts = module.checkpoint_parts
                module.checkpoint_parts = lambda: parts() | {"last": self._signal_when_read()}

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if (self.moment, self.step, self.rank) == ("after_step", module.step, trainer.global_rank):
            signal.raise_signal(self.number)

    def _signal_when_read(self):
        signal.raise_signal(self.number)
        yield from ()


class Gate(Callback):
    """Holds the run before a step, having made the file `at-STEP`, until a signal reaches it."""

    def __init__(self, steps):
        self.steps = steps

    def on_train_batch_start(self, trainer, module, batch, index):
        marker = Path(f"at-{module.step + 1}")
        if module.step + 1 in self.steps and trainer.is_global_zero and not marker.exists():
            marker.write_text(str(os.getpid()))
            wait_for(signals.received)


class RunsOutOnRankOne(Callback):
    """Runs out of memory in step 3, while no block is checkpointed."""

    def on_before_backward(self, trainer, module, loss):
        if (trainer.global_rank, module.step, module.checkpointing_level) == (1, 2, 3):
            raise torch.OutOfMemoryError
