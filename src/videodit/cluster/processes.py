"""Starting a node's ranks, passing signals on to them, and ending them all when one fails."""

import multiprocessing
import os
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, TypeVar

import torch

from videodit.cluster.placement import Placement
from videodit.core import signals
from videodit.core.errors import EXPECTED, RunError
from videodit.core.streams import harmless_output

T = TypeVar("T")

GRACE_SECONDS = 10.0
"""How long the other ranks have to close their files once one has failed."""

# When one rank fails the others follow, so these are in the order of the likeliest cause.
_REPORTED, _DIED, _CRASHED, _FINISHED = range(4)


class _Outcome(NamedTuple):
    kind: int
    value: Any


def run_ranks(placement: Placement, work: Callable[[Placement], T], preload: Sequence[str]) -> T:
    """Run `work` in a process for each device, and return the first one's result.

    On a machine without a GPU the ranks fork from one process that has imported `preload`.
    """
    # Importing a library can start CUDA, which does not survive a fork.
    context: Any = multiprocessing.get_context(
        "spawn" if torch.cuda.is_available() else "forkserver"
    )
    context.set_forkserver_preload(list(preload))
    threads = max(1, torch.get_num_threads() // placement.devices)
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        threads = max(1, int(asked))
    ranks: dict[Connection, Any] = {}
    with tempfile.TemporaryDirectory() as scratch, signals.catching(signals.ALL):
        meeting_point = placement.meeting_point or f"file://{scratch}/ranks"
        try:
            with signals.held_back():
                resource_tracker.ensure_running()  # apart, since it lets signals through again
            for local in range(placement.devices):
                own = replace(
                    placement,
                    first_rank=placement.first_rank + local,
                    local_rank=local,
                    meeting_point=meeting_point,
                )
                reader, writer = context.Pipe(duplex=False)
                arguments = (work, own, dict(os.environ), threads, writer)
                process = context.Process(
                    target=_rank, args=arguments, name=f"rank {own.first_rank}"
                )
                with signals.held_back(), writer:
                    process.start()
                ranks[reader] = process
            outcomes = _supervise(ranks)
        finally:
            for reader, process in ranks.items():
                process.kill()
                process.join()
                reader.close()
        kind, value = min(outcomes.values(), key=lambda outcome: outcome.kind)
        if kind == _FINISHED:
            return outcomes[next(iter(ranks))].value
        ending = signals.received().intersection(signals.ENDING) - {signal.SIGINT}
        if kind == _DIED and (cause := signals.strongest(ending)):  # before the first step
            raise signals.Stopped(cause)
        raise value


def _supervise(ranks: dict[Connection, Any]) -> dict[Connection, _Outcome]:
    """Pass signals on to the ranks until all have ended, or the grace period has run out."""
    outcomes: dict[Connection, _Outcome] = {}
    passed_on: set[signal.Signals] = set()
    deadline = float("inf")
    while time.monotonic() < deadline and (live := [p for p in ranks.values() if p.is_alive()]):
        for number in signals.received() - passed_on:
            passed_on.add(number)
            for process in live:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, number)
        waiting = [reader for reader in ranks if reader not in outcomes]
        wait([*waiting, *(process.sentinel for process in live)], timeout=0.1)
        outcomes |= _read(ranks, waiting)
        if not waiting or any(outcome.kind != _FINISHED for outcome in outcomes.values()):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
    return outcomes | _read(ranks, [reader for reader in ranks if reader not in outcomes])


def _read(ranks: dict[Connection, Any], readers: list[Connection]) -> dict[Connection, _Outcome]:
    """Return the outcome of each of these ranks that has reported or died."""
    outcomes = {}
    for reader in readers:
        # A dead rank's pipe stays open for as long as its data workers do.
        process, ended = ranks[reader], not ranks[reader].is_alive()
        try:
            if reader.poll():
                outcomes[reader] = reader.recv()
                continue
        except EOFError:
            process.join()
            ended = True
        if ended:
            outcomes[reader] = _Outcome(_DIED, RunError(_how_it_died(process)))
    return outcomes


def _how_it_died(process: Any) -> str:
    if process.exitcode < 0:
        cause = signal.Signals(-process.exitcode).name
        return f"{process.name} was killed by {cause}. The same command resumes the run"
    return (
        f"{process.name} exited with status {process.exitcode}. Each rank imports the main script, "
        'so one that calls videodit must do so under `if __name__ == "__main__":`'
    )


def _rank(
    work: Callable[[Placement], Any],
    placement: Placement,
    environment: dict[str, str],
    threads: int,
    parent: Connection,
) -> None:
    """Run `work` as one rank, and send the parent its result or its error."""
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.environ.clear()  # the fork server's is that of the first run
    os.environ.update(environment)
    torch.set_num_threads(threads)
    signals.ignore_repeats()
    with harmless_output(), signals.catching(signals.REQUEUEING):
        try:
            signals.let_through()
            outcome = _Outcome(_FINISHED, work(placement))
        except (*EXPECTED, SystemExit, KeyboardInterrupt) as error:
            outcome = _Outcome(_REPORTED, error)
        except Exception:
            message = f"rank {placement.first_rank} failed:\n{traceback.format_exc()}"
            outcome = _Outcome(_CRASHED, RunError(message))
        with signals.held_back():
            parent.send(outcome)
    if outcome.kind == _FINISHED and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _die_with_parent() -> None:
    """Exit when the parent does, or a killed run's ranks would train on and hold its folder."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
