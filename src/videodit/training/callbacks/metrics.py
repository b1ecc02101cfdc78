"""Logging each step's losses and speed."""

import resource
import sys
import time
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from videodit.core.batch import Batch
from videodit.core.shapes import ClipShape
from videodit.data.stream import Stream
from videodit.models.family import Family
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
    def __init__(self, stream: Stream, stopwatch: Stopwatch) -> None:
        self._stream, self._stopwatch, self._started = stream, stopwatch, 0.0

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        self._started = time.perf_counter()

    def after_step(
        self, module: VideoModule, metrics: dict[str, Any], batches: list[Batch]
    ) -> None:
        log, launch = module.config.log, module.launch
        if not (module.due(log.every) or (log.every and (module.step == 1 or module.bad_steps))):
            return
        launch.compute.synchronize()
        seconds = time.perf_counter() - self._started
        own = (
            [name for batch in batches for name in batch.names],
            self._started - self._stopwatch.idle_since,
            _peak_bytes(launch.compute.device),
        )
        names, waits, peaks = zip(*launch.world.share(own), strict=True)
        # The backward pass costs two forwards. Recomputation does not count as useful work.
        flops = sum(
            (role.forwards + 2 * role.backwards) / len(batches) * _forward_flops(role.family, batch)
            for role in module.denoisers.values()
            for batch in batches
        )
        row = metrics | {
            "perf/step_time": seconds,
            "perf/data_wait": max(waits),
            "perf/tflops": flops / launch.mesh.sample.size / seconds / 1e12,
            "perf/peak_memory": max(peaks) / 2**30,
        }
        read = self._stream.samples_read(module.step)
        row["data/epoch"] = sum(read) / launch.samples
        for number, source in enumerate(self._stream.sources if len(read) > 1 else ()):
            row[f"data/share/{number}"] = read[number] / sum(read)
            row[f"data/epoch/{number}"] = read[number] / len(source)
        if log.sample_keys:
            row["data/keys"] = [name for each in names[:: launch.mesh.sample.size] for name in each]
        launch.journal.log(module.step, row)


def _forward_flops(family: Family, batch: Batch) -> int:
    parts = (batch.latents["video"], batch.conditions.get("prefix"))
    frames = sum(part.shape[2] for part in parts if part is not None)
    return len(batch.slots) * _flops_of_one(family, batch.shape, frames)


@cache
def _flops_of_one(family: Family, shape: ClipShape, latent_frames: int) -> int:
    """A task's source or reference frames make a clip that much longer."""
    frames = (latent_frames - 1) * family.geometry().latents.frames_per_latent + 1
    return family.forward_flops(replace(shape, frames=frames))


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
