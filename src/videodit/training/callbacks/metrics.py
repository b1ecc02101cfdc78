"""Logging each step's losses and speed."""

import resource
import sys
import time
from typing import Any

import torch

from videodit.core.batch import Batch
from videodit.training.callbacks.base import RunCallback
from videodit.training.module import VideoModule


class Stopwatch(RunCallback):
    """The last callback, so that validation and saving do not count as waiting for data."""

    def __init__(self) -> None:
        self.idle_since = time.perf_counter()

    def before_training(self, module: VideoModule) -> None:
        self.idle_since = time.perf_counter()

    def after_step(
        self, module: VideoModule, metrics: dict[str, Any], batches: list[Batch]
    ) -> None:
        self.idle_since = time.perf_counter()


class Metrics(RunCallback):
    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._started, self._step_flops = 0.0, 0

    def before_training(self, module: VideoModule) -> None:
        config = module.config
        clips = len(module.plan.slots(config.global_batch_size))
        # The backward pass costs two forwards. Recomputation does not count as useful work.
        self._step_flops = 3 * clips * config.model.forward_flops(config.data.shape)

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        self._started = time.perf_counter()

    def after_step(
        self, module: VideoModule, metrics: dict[str, Any], batches: list[Batch]
    ) -> None:
        log = module.config.log
        if not (module.due(log.every) or (log.every and module.step == 1)):
            return
        module.launch.compute.synchronize()
        seconds = time.perf_counter() - self._started
        row = metrics | {
            "perf/step_time": seconds,
            "perf/data_wait": self._started - self._stopwatch.idle_since,
            "perf/tflops": self._step_flops / seconds / 1e12,
            "perf/peak_memory": _peak_bytes(module.launch.compute.device) / 2**30,
        }
        if log.sample_keys:
            row["data/keys"] = [name for batch in batches for name in batch.names]
        module.launch.journal.log(module.step, row)


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
