"""Callbacks and a logger that use nothing but Lightning's own interface."""

from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger

import videodit
from tests.support.runs import SMALL


def fit(*overrides, **objects):
    return videodit.train(videodit.compose([*SMALL, "run.dir=run", *overrides]), **objects)


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == self.step


class Hooks(Callback):
    """Notes every hook with its `global_step`, but for one that manual optimization lacks."""

    def __init__(self):
        self.calls = []
        for name in dir(Callback):
            if name.startswith("on_") and name != "on_before_zero_grad":
                setattr(self, name, lambda t, *_, n=name: self.calls.append((n, t.global_step)))


class Memory(Logger):
    name, version = "memory", "0"

    def __init__(self):
        super().__init__()
        self.rows, self.statuses = [], []

    def log_hyperparams(self, params):
        self.hyperparameters = params

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))

    def finalize(self, status):
        self.statuses.append(status)

    def series(self, key):
        return {step: row[key] for step, row in self.rows if key in row}
