"""Small messages between all of a run's ranks. They travel on the CPU, apart from the tensors."""

import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from videodit.cluster.placement import Placement
from videodit.core.errors import EXPECTED

T = TypeVar("T")

# One rank may pack a dataset while the others wait. A rank that dies is noticed at once anyway.
_PATIENCE = timedelta(days=1)


_ON_ALL = "raised_on_all_ranks"


def raised_on_all(error: BaseException) -> bool:
    """If so the ranks are still in step, and can go on to other work together."""
    return hasattr(error, _ON_ALL)


class World:
    """Every rank must make the same calls in the same order. Made bare, it is a lone process."""

    def __init__(self, group: Any = None, local_rank: int = 0) -> None:
        self._group, self.local_rank = group, local_rank
        self.rank = 0 if group is None else dist.get_rank()
        self.size = 1 if group is None else dist.get_world_size()

    @classmethod
    def join(cls, placement: Placement, device: torch.device, backend: str) -> Self:
        """The default process group outlives a run, so that the next job of a sweep can use it."""
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            if (
                placement.nodes == 1
                and placement.meeting_point != "env://"
                and sys.platform == "linux"
            ):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            dist.init_process_group(
                backend,
                placement.meeting_point,
                timedelta(minutes=30),
                placement.world_size,
                placement.first_rank,
            )
        return cls(dist.new_group(backend="gloo", timeout=_PATIENCE), placement.local_rank or 0)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def for_another_thread(self) -> "World":
        if self.size == 1:
            return self
        return World(dist.new_group(backend="gloo", timeout=_PATIENCE), self.local_rank)

    def share(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self._group)
        return values

    def collect(self, value: T) -> list[T]:
        """Every rank's value on the first rank, and nothing on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_first else []
        dist.gather_object(value, values or None, dst=0, group=self._group)
        return values

    def on_all(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If one rank fails, all raise its error, so none is left waiting."""
        try:
            own: tuple[Any, Exception | None] = (work(), None)
        except EXPECTED as error:
            own = (None, error)
        outcomes = self.share(own)
        for _, failure in [own, *outcomes]:
            if failure:
                vars(failure)[_ON_ALL] = True
                raise failure
        return [result for result, _ in outcomes]

    def on_first(self, work: Callable[[], T]) -> T:
        """Only the first rank works, and all get its result or its error."""
        results: list[Any] = self.on_all(work if self.is_first else lambda: None)
        return results[0]

    def first_then_rest(self, work: Callable[[], T]) -> T:
        """Each rank's own result, for work that fills a cache which the rest then read."""
        own: list[T] = []
        self.on_first(lambda: own.append(work()))
        self.on_all(lambda: None if own else own.append(work()))
        return own[0]
