"""Small messages between all of a run's ranks. They travel on the CPU, apart from the tensors."""

import ipaddress
import math
import os
import socket
import sys
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import psutil
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllreduceOptions, PrefixStore
from torch.distributed.rendezvous import rendezvous

from videodit.cluster.placement import Placement
from videodit.core.errors import EXPECTED
from videodit.core.signals import Stopped
from videodit.core.waiting import waiting_for

_LAST_ADDRESS = "videodit/last-address"

T = TypeVar("T")

# One rank may pack a dataset or calibrate a model while the others wait. A rank that dies is
# noticed at once anyway. In milliseconds this still fits 32 bits.
_PATIENCE = timedelta(days=21)
_MEETING = timedelta(minutes=30)

_ON_ALL = "raised_on_all_ranks"


class World:
    """The ranks of a run, and the collectives that pass Python objects between them.

    Every rank must make the same calls in the same order. `World()` is a lone process.
    """

    def __init__(self, group: Any = None, local_rank: int = 0) -> None:
        self._group, self.local_rank = group, local_rank
        self.rank = 0 if group is None else dist.get_rank()
        self.size = 1 if group is None else dist.get_world_size()

    @classmethod
    def join(cls, placement: Placement, device: torch.device, backend: str) -> Self:
        """Join the other ranks, and return their World.

        The default process group outlives a run, so that the next job of a sweep can use it.
        """
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            assert placement.meeting_point is not None
            rank, size = placement.first_rank, placement.world_size
            with waiting_for(f"all {size} ranks to meet at {placement.meeting_point}", math.inf):
                store, *_ = next(rendezvous(placement.meeting_point, rank, size, timeout=_MEETING))
            if placement.nodes > 1:
                if interface := interface_to_others(placement, store):
                    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            elif sys.platform == "linux":
                os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            store.set_timeout(_MEETING)
            own = PrefixStore("default_pg", store)
            dist.init_process_group(backend, None, _MEETING, size, rank, own)
        return cls(dist.new_group(backend="gloo", timeout=_PATIENCE), placement.local_rank or 0)

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def for_another_thread(self) -> "World":
        """Return a World with its own process group, whose calls may overlap this one's."""
        if self.size == 1:
            return self
        return World(dist.new_group(backend="gloo", timeout=_PATIENCE), self.local_rank)

    def all_arrive(self, seconds: float) -> bool:
        """Return whether every rank makes this call in time. If not, this World is spent."""
        options = AllreduceOptions()  # `monitored_barrier` would limit only rank zero's wait
        options.timeout = timedelta(seconds=seconds)
        try:
            if self.size > 1:
                self._group.allreduce([torch.zeros(1)], options).wait()
        except RuntimeError:
            return False
        return True

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with waiting_for("the other ranks", math.inf) if self.is_rank_zero else nullcontext():
            dist.all_gather_object(values, value, self._group)
        return values

    def gather(self, value: T) -> list[T]:
        """Return every rank's value on rank zero, and an empty list on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_rank_zero else []
        dist.gather_object(value, values or None, dst=0, group=self._group)
        return values

    def on_all(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, and return all their results.

        If one rank fails with an expected error, or is stopped by a signal, all raise that, so
        that none is left waiting. An error outranks a signal.
        """
        try:
            own: tuple[Any, BaseException | None] = (work(), None)
        except (*EXPECTED, Stopped) as error:
            own = (None, error)
        outcomes = self.all_gather(own)
        for _, failure in sorted([own, *outcomes], key=lambda each: isinstance(each[1], Stopped)):
            if failure:
                vars(failure)[_ON_ALL] = True
                raise failure
        return [result for result, _ in outcomes]

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run `work` on rank zero alone, and give every rank its result or its error."""
        results: list[Any] = self.on_all(work if self.is_rank_zero else lambda: None)
        return results[0]

    def rank_zero_first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank zero and then on the others, and return this rank's own result.

        It is for work that fills a cache which the other ranks then read.
        """
        own: list[T] = []
        self.on_rank_zero(lambda: own.append(work()))
        self.on_all(lambda: None if own else own.append(work()))
        return own[0]


def raised_on_all(error: BaseException) -> bool:
    """Return whether every rank raised this error, so that they can go on together."""
    return hasattr(error, _ON_ALL)


def interface_to_others(placement: Placement, store: Any) -> str | None:
    """Return the interface that routes to the meeting point. Every rank must call it.

    By itself gloo binds whatever the host's name resolves to, which is loopback on many machines.
    On the meeting point's own node the route may be loopback too, so there it is the one to the
    last rank.
    """
    host = urlsplit(placement.meeting_point or "").hostname or os.environ["MASTER_ADDR"]
    own = _own_address_towards(host)
    if placement.first_rank == placement.world_size - 1:
        store.set(_LAST_ADDRESS, own)
    if ipaddress.ip_address(own).is_loopback:
        own = _own_address_towards(store.get(_LAST_ADDRESS).decode())
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, has in interfaces if own in (a.address for a in has)), None)


def _own_address_towards(host: str) -> str:
    family, *_, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # it only looks up the route, and sends nothing
        return str(probe.getsockname()[0])
