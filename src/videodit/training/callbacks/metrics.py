"""Logging each step's losses and speed."""

import time
from typing import Any

from lightning.pytorch import Callback, Trainer

from videodit.core.batch import Batch
from videodit.core.device import peak_memory
from videodit.data.stream import Stream
from videodit.planning.flops import latent_frames, peak_tflops, role_flops
from videodit.training.callbacks.base import step_metrics
from videodit.training.module import VideoModule


class Metrics(Callback):
    """Writes a step's row. It is the first callback, so that it times the step alone."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._logged_step = stream, 0
        self.restart()

    def restart(self) -> None:
        """Forget the last step. The time from now to the next one's start is the wait for data."""
        self.latest: dict[str, Any] = {}
        self.batches: list[Batch] = []
        self._idle_since = time.perf_counter()

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        self._started = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Clipping has waited for the device. What is queued since falls into the next step's time.
        self._seconds = time.perf_counter() - self._started
        self.latest, self.batches = step_metrics(outputs), batch
        self._passes = {n: (d.forwards, d.backwards) for n, d in pl_module.denoisers.items()}
        self.log_if_due(pl_module)

    def log_if_due(self, module: VideoModule) -> None:
        if not module.logs_at(module.step) or self._logged_step == module.step:
            return
        self._logged_step, seconds, batches = module.step, self._seconds, self.batches
        log, launch = module.config.log, module.launch
        own = (
            [name for batch in batches for name in batch.names],
            self._started - self._idle_since,
            peak_memory(launch.compute.device),
        )
        names, waits, peaks = zip(*launch.world.all_gather(own), strict=True)
        config = module.config
        flops = sum(
            role_flops(config.role(name), batch.shape, latent_frames(batch), *passes)
            * (len(batch.slots) / len(batches))
            for name, passes in self._passes.items()
            for batch in batches
        )
        tflops = flops / launch.mesh.sample.size / seconds / 1e12
        row = self.latest | {
            "perf/step_time": seconds,
            "perf/data_wait": max(waits),
            "perf/tflops": tflops,
            "perf/peak_memory": max(peaks) / 2**30,
        }
        if peak := log.peak_tflops or peak_tflops(launch.compute.device_name):
            row["perf/mfu"] = tflops / peak
        row["data/epoch"] = self._stream.epochs(module.step)
        read = self._stream.samples_read(module.step)
        if len(read) > 1:
            for number, source in enumerate(self._stream.sources):
                row[f"data/share/{number}"] = read[number] / sum(read)
                row[f"data/epoch/{number}"] = read[number] / len(source)
        if log.sample_keys:
            row["data/keys"] = [name for each in names[:: launch.mesh.sample.size] for name in each]
        launch.journal.log(module.step, row)
