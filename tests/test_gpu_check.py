"""The logic of `make gpu-check`, on a CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import ROOT, wait_for
from tools.gpu_check import SECONDS, Stage, run, stages
from videodit.cli import bench

HANG = (
    "import subprocess, sys, time; print('[gw0] [ 50%] PASSED tests/a.py::one');"
    "child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)']);"
    "open('{json}.pid', 'w').write(str(child.pid)); time.sleep(600)"
)


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().split()[2] != "Z"


def test_a_stage_that_hangs_or_fails_costs_only_its_share_and_results_are_written_as_it_goes(
    tmp_path,
):
    sees = f"import json; assert json.load(open('{tmp_path}/summary.json'))['hangs']['tests']"
    plan = [
        Stage("hangs", 3, ["-c", HANG]),
        Stage("fails", 10, ["-c", "raise SystemExit(1)"]),
        Stage("sees", 10, ["-c", sees]),
        Stage("too late", 100, ["-c", "pass"]),
    ]
    summary = run(plan, tmp_path, 17.5)
    outcomes = [stage["outcome"] for stage in summary.values()]
    assert outcomes == ["out of time", "failed", "finished", "not run"]
    assert summary["hangs"]["tests"] == {"PASSED": 1}
    assert json.loads((tmp_path / "summary.json").read_text()) == summary
    wait_for(lambda: not is_running((tmp_path / "hangs.json.pid").read_text()), 10)


def test_the_tests_come_first_and_every_benchmark_exists():
    first, *others = stages("cuda")
    assert first.name == "tests" and SECONDS < 9 * 60
    assert {stage.name for stage in others} <= bench.SUITES.keys()


@pytest.mark.ci
def test_a_real_benchmarks_targets_reach_the_summary(tmp_path):
    (stage,) = (stage for stage in stages("cpu") if stage.name == "quantizer")
    found = run([stage._replace(seconds=300)], tmp_path, 300)["quantizer"]
    assert found["outcome"] == "finished"
    assert found["targets"] == json.loads((tmp_path / "quantizer.json").read_text())[0]["targets"]


@pytest.mark.ci
def test_it_refuses_a_machine_without_a_gpu():
    command = [sys.executable, ROOT / "tools/gpu_check.py"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 2 and "no CUDA GPU" in result.stderr
