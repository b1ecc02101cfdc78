"""Logging each step's losses and speed."""

import time
from typing import Any

from videodit.config.flops import latent_frames, role_flops
from videodit.core.batch import Batch
from videodit.core.device import peak_memory
from videodit.core.flops import peak_tflops
from videodit.data.stream import Stream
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
        # Clipping has waited for the device. What is queued since falls into the next step's time.
        seconds = time.perf_counter() - self._started
        own = (
            [name for batch in batches for name in batch.names],
            self._started - self._stopwatch.idle_since,
            peak_memory(launch.compute.device),
        )
        names, waits, peaks = zip(*launch.world.share(own), strict=True)
        config = module.config
        flops = sum(
            role_flops(
                config.role(name), batch.shape, latent_frames(batch), role.forwards, role.backwards
            )
            * (len(batch.slots) / len(batches))
            for name, role in module.denoisers.items()
            for batch in batches
        )
        tflops = flops / launch.mesh.sample.size / seconds / 1e12
        row = metrics | {
            "perf/step_time": seconds,
            "perf/data_wait": max(waits),
            "perf/tflops": tflops,
            "perf/peak_memory": max(peaks) / 2**30,
        }
        if peak := log.peak_tflops or peak_tflops(launch.compute.device_name):
            row["perf/mfu"] = tflops / peak
        row["data/epoch"] = self._stream.epochs(module.step)
        read = self._stream.samples_read(module.step)
        for number, source in enumerate(self._stream.sources if len(read) > 1 else ()):
            row[f"data/share/{number}"] = read[number] / sum(read)
            row[f"data/epoch/{number}"] = read[number] / len(source)
        if log.sample_keys:
            row["data/keys"] = [name for each in names[:: launch.mesh.sample.size] for name in each]
        launch.journal.log(module.step, row)
