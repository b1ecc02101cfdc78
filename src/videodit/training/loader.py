"""The DataLoader of a run's steps, which ends in a clear error where torch's would hang or crash.

A failure is an item like any other, so that `VideoDataModule` can raise it on all ranks at once.
"""

import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from videodit.core.console import warn
from videodit.core.errors import EXPECTED, RunError
from videodit.core.waiting import Abandoned, waiting_for
from videodit.data.source import SampleRef
from videodit.data.stream import StepSamples, Stream
from videodit.media.frames import View


@dataclass(frozen=True)
class _Unshared:
    """What a worker sends for a step whose tensors do not fit in shared memory."""

    step: int


class Steps(Dataset[Any]):
    """Maps the number of a step to the samples of this rank's slots."""

    def __init__(
        self, stream: Stream, slots: Sequence[int], read: Callable[[SampleRef, View], Any]
    ) -> None:
        self._stream, self._slots, self._read = stream, slots, read

    def __getitem__(self, step: int) -> StepSamples[Any] | _Unshared | Exception:
        try:
            samples = self._stream.read_step(step, self._slots, self._read)
        except EXPECTED as error:
            return error  # raised in a worker, it would arrive with a traceback in its message
        if get_worker_info() is not None:
            try:
                _Sharing(io.BytesIO()).dump(samples)
            except RuntimeError:
                return _Unshared(step)
        return samples


class _Sharing(pickle.Pickler):
    """Moves an item's tensors to shared memory. torch would, in a thread whose errors are lost."""

    def persistent_id(self, value: Any) -> int | None:
        return id(value.share_memory_()) if isinstance(value, Tensor) else None


class StepLoader(DataLoader[Any]):
    """A loader that tells Lightning that it resumes exactly. The step is all of its state."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def __iter__(self) -> Any:
        items: Any = super().__iter__()
        if self.num_workers:
            # torch reports a dead worker from a signal handler, even in the middle of an update.
            # Without that, it does so when the worker's item is due.
            torch._C._remove_worker_pids(id(items))
            items._worker_pids_set = False
        return self._watched(items)

    def _watched(self, items: Any) -> Iterator[Any]:
        has_warned = False
        while True:
            try:
                with waiting_for("the next step's data"):
                    item = next(items, None)
                    if isinstance(item, _Unshared):
                        if not has_warned:
                            warn(_TOO_LITTLE_SHARED_MEMORY)
                        item, has_warned = self.dataset[item.step], True
            except Abandoned as error:
                item = error
            except RuntimeError as error:
                if "exited unexpectedly" not in str(error):
                    raise
                item = RunError(_DEAD_WORKER)
            if item is None:
                return
            if isinstance(item, Exception):
                for worker in getattr(items, "_workers", ()):  # a stuck one would hold up the exit
                    worker.kill()
                    worker.join(1)  # one that waits for a dead mount may not end at once
            yield item


_TOO_LITTLE_SHARED_MEMORY = (
    "/dev/shm is too small for the data workers' clips, so this process decodes them again, which "
    "is slow: give Docker --shm-size=8g, or set data.num_workers=0"
)
_DEAD_WORKER = (
    "a data worker has died, most often for lack of the host's memory: lower data.num_workers. "
    "The same command resumes the run"
)
