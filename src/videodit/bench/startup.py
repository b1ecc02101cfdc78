"""How long a user waits for help or for an error, beside importing torch."""

import subprocess
import sys
from functools import partial

import torch

from videodit.bench.results import Result, at_most, result
from videodit.bench.timing import race
from videodit.core.device import Compute

_COMMANDS = ("--help", "train optim.lrr=1", "train optim.lr=-1", "train data.frames=16")


def bench_startup(rounds: int) -> Result:
    commands = {"import torch": ["-c", "import torch"]}
    commands |= {f"videodit {text}": ["-m", "videodit", *text.split()] for text in _COMMANDS}
    runs = {
        name: partial(subprocess.run, [sys.executable, *words], capture_output=True)
        for name, words in commands.items()
    }
    steps = race(runs, cpu := Compute(torch.device("cpu"), torch.float32), rounds)
    slowest = max(step["ratio"] for name, step in steps.items() if name != "import torch")
    targets = [at_most("the slowest over importing torch", slowest, 1)]
    return result("startup", "A new process", cpu, steps, targets)
