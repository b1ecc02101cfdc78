import errno
import fcntl
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from videodit.files import locks

LOCK = Path("lock")


@pytest.fixture
def without_locks(monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "fcntl", unsupported)


def is_free():
    with locks.try_lock(LOCK) as is_taken:
        return is_taken


@pytest.mark.parametrize("has_locks", [True, False])
def test_threads_take_turns(request, has_locks):
    if not has_locks:
        request.getfixturevalue("without_locks")
    (count := Path("count")).write_text("0")

    def add_one(_):
        with locks.locked(LOCK, "counting"):
            before = int(count.read_text())
            time.sleep(0.01)
            count.write_text(str(before + 1))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add_one, range(8)))
    assert count.read_text() == "8"


def test_a_lock_outlasts_the_reading_of_its_file_and_keeps_out_a_posix_lock():
    with locks.locked(LOCK, "testing"):
        LOCK.read_bytes()
        assert not is_free()
        with LOCK.open("a") as file, pytest.raises(BlockingIOError):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # which earlier releases take on a run
    assert is_free()


def test_a_lock_ends_with_its_killed_holder_and_not_with_a_forked_worker():
    script = """
import os, sys, pathlib, videodit.files.locks as locks
with locks.locked(pathlib.Path("lock"), "testing"):
    if not os.fork():
        print("forked", flush=True)
    sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as holder:
        assert holder.stdout.readline() == b"forked\n"
        assert not is_free()
        holder.kill()
        assert holder.wait() == -signal.SIGKILL
        assert is_free()  # while the worker still waits for its input


def test_without_locks_a_live_holder_stays_and_a_killed_one_is_replaced(without_locks, monkeypatch):
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.2)
    with locks.locked(LOCK, "testing"):
        time.sleep(1)
        assert not is_free()
    Path("lock.held").touch()
    assert not is_free()
    with locks.locked(LOCK, "testing"):
        assert not is_free()
