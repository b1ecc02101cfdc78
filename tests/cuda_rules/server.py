"""A warm process with CUDA's rules, which forks the ranks of one videodit command for each request.

Each line of its input is a request in JSON. It answers with a line of the ranks' exit statuses.
"""

import importlib
import json
import os
import signal
import sys
import traceback
from pathlib import Path

from tests.cuda_rules import device

device.install()  # before any library looks for a GPU

from tests.cuda_rules import graphs  # noqa: E402
from tests.support.layouts import free_port  # noqa: E402
from videodit.cli.main import main  # noqa: E402
from videodit.training.own_trainer import VideoModule  # noqa: E402
from videodit.training.train import PRELOAD  # noqa: E402


def run_rank(request, rank, port):
    """Run the command, and write the events so far at the start of each step and at the end."""
    os.chdir(request["folder"])
    log = os.open("log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    signal.alarm(300)
    if (ranks := request["ranks"]) > 1:  # as torchrun would
        counts = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        os.environ.update({name: str(count) for name, count in counts.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo")
    device.become(ranks, request["capability"], request["memory"])
    if request["flash3"]:
        device.provide_flash3()
    if "trainer.compile=true" in request["arguments"]:
        graphs.install()
    marks, training_step = [], VideoModule.training_step

    def marked_step(module, batch, batch_idx):
        marks.append(device.events())
        return training_step(module, batch, batch_idx)

    VideoModule.training_step = marked_step
    status = main(request["arguments"])
    listed = [[[*key, n] for key, n in mark.items()] for mark in (*marks, device.events())]
    Path(f"events-{rank}.json").write_text(json.dumps(listed))
    return status


def fork(request, rank, port):
    if pid := os.fork():
        return pid
    status = 1
    try:
        status = run_rank(request, rank, port) or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def serve():
    for name in (*PRELOAD, "videodit.evaluation.compare"):
        importlib.import_module(name)
    for line in sys.stdin:
        request, port = json.loads(line), free_port()
        pids = [fork(request, rank, port) for rank in range(request["ranks"])]
        statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
        print(json.dumps(statuses), flush=True)
