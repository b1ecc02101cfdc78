"""The most that torch's allocator holds during a real run."""

from itertools import accumulate
from pathlib import Path

import torch
from lightning.pytorch import Callback

from tests.support.runs import callback, train


class Allocations(Callback):
    """From before the model is built, on each rank."""

    def __init__(self, folder):
        self.folder = folder
        self.profile = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
        self.profile.__enter__()

    def on_train_end(self, trainer, module):
        self.profile.__exit__(None, None, None)
        events = [e for e in self.profile.kineto_results.events() if e.name() == "[memory]"]
        peak = max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
        Path(self.folder, f"peak-{trainer.global_rank}").write_text(str(peak))


def measured_peak(folder, settings):
    train(folder, callback(Allocations, folder=folder), base=settings)
    return int(Path(folder, "peak-0").read_text())
