import json
import os
import shlex
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from tests.support.runs import ROOT

START = (
    "import ctypes, sys; ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL); "
    "from tests.cuda_rules import server; server.serve()"
)


@dataclass
class Rank:
    """One rank's events so far, at the start of each step and at the end of the command."""

    marks: list[Counter]

    def in_step(self, kind, step=3):
        """From the start of a step to the start of the next, with its logging and its data."""
        return _of_kind(self.marks[step] - self.marks[step - 1], kind)

    def in_all(self, kind):
        return _of_kind(self.marks[-1], kind)


def _of_kind(events, kind):
    return Counter({detail: count for (own, detail), count in events.items() if own == kind})


@pytest.fixture(scope="session")
def server(tmp_path_factory, private_caches):
    if torch.version.cuda or not torch.__version__.startswith("2.13."):
        pytest.skip("CUDA's rules need the CPU build of the torch in constraints.txt")
    library, home = tmp_path_factory.mktemp("cuda") / "device.so", Path(torch.__file__).parent
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib"]
    flags += [f"-Wl,-rpath,{home}/lib", "-lc10", "-ltorch_cpu", "-o", library]
    subprocess.run(["c++", Path(__file__).with_name("device.cpp"), *flags], check=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-c", START, library], env=environment, **pipes) as own:
        yield own


@pytest.fixture(scope="session")
def cuda(server):
    """Runs a videodit command under CUDA's rules, and returns its ranks. None may stray."""

    def run(*arguments, ranks=1, capability=(9, 0), flash3=False, memory=80 * 2**30):
        words = [w for a in arguments for w in (shlex.split(a) if isinstance(a, str) else a)]
        request = {"arguments": list(map(str, words)), "folder": str(Path.cwd()), "ranks": ranks}
        request |= {"capability": capability, "flash3": flash3, "memory": memory}
        print(json.dumps(request), file=server.stdin, flush=True)
        assert json.loads(server.stdout.readline()) == [0] * ranks, Path("log").read_text()[-6000:]
        found = []
        for rank in range(ranks):
            marks = json.loads(Path(f"events-{rank}.json").read_text())
            found.append(Rank([Counter({(k, d): n for k, d, n in mark}) for mark in marks]))
            assert found[-1].in_all("launch"), "nothing ran on the device"
            assert not found[-1].in_all("other GPU")
        return found

    return run
