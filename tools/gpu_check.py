"""`make gpu-check`: the GPU tests, then the GPU benchmarks, the most valuable first.

Each stage is a process with a time limit, so one that hangs costs only its own share. After each,
`summary.json` is written again beside the stage's log and figures.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
SECONDS = 525.0
_LEAST_SECONDS = 15.0
"""The least time for which a stage is started."""


class Stage(NamedTuple):
    """One process of the check, with its time limit."""

    name: str
    seconds: float
    arguments: list[str]
    """Python's arguments. A benchmark writes its figures to the file that `{json}` stands for."""


def stages(accelerator: str) -> list[Stage]:
    def bench(name: str, seconds: float, *options: str) -> Stage:
        command = ["-m", "videodit", "bench", f"--accelerator={accelerator}", "--json={json}"]
        return Stage(name, seconds, [*command, f"--only={name}", *options])

    workers = ["-n", "6", "--dist=load"] if find_spec("xdist") else []
    return [
        Stage("tests", 170, ["-m", "pytest", "-v", "-m", "gpu and not long", *workers]),
        bench("sparse", 110, "--tokens=32760", "--rounds=3"),
        bench("model", 130, "--rounds=3"),
        bench("forward", 60, "--tokens", "4096", "32760"),
        bench("paired", 40, "--tokens", "4096", "32760", "--rounds=3"),
        bench("tuned", 190, "--rounds=3"),
        bench("lora", 30, "--tokens=4096"),
        bench("nvfp4", 70, "--tokens", "1024", "4096"),
        bench("quantizer", 30),
        bench("rounding", 30),
        bench("step", 60),
        bench("attention", 60, "--tokens", "4096", "32760", "--rounds=3"),
        bench("qat", 90, "--tokens=32760", "--rounds=3"),
    ]


def run(plan: list[Stage], out: Path, seconds: float) -> dict[str, dict[str, Any]]:
    out.mkdir(parents=True, exist_ok=True)
    deadline, summary = time.monotonic() + seconds, {s.name: {"outcome": "not run"} for s in plan}
    for stage in plan:
        if (left := deadline - time.monotonic()) >= min(_LEAST_SECONDS, stage.seconds):
            summary[stage.name] = _run_stage(stage, out, min(stage.seconds, left))
        (out / "summary.json").write_text(json.dumps(summary, indent=2))
        print(stage.name, json.dumps(summary[stage.name]), flush=True)
    return summary


def _run_stage(stage: Stage, out: Path, seconds: float) -> dict[str, Any]:
    log, figures, started = out / f"{stage.name}.log", out / f"{stage.name}.json", time.monotonic()
    figures.unlink(missing_ok=True)
    command = [sys.executable, *(word.replace("{json}", str(figures)) for word in stage.arguments)]
    paths = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
    with log.open("w") as file:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True
        )
        try:
            outcome = "failed" if process.wait(seconds) else "finished"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its ranks, which hold GPU memory
            process.wait()
    found: dict[str, Any] = {"outcome": outcome, "seconds": round(time.monotonic() - started)}
    if tests := Counter(
        re.findall(r"(?:\] |::.* )(PASSED|FAILED|ERROR|SKIPPED)\b", log.read_text())
    ):
        found["tests"] = dict(tests)
    if figures.exists():
        found["targets"] = [
            t for result in json.loads(figures.read_text()) for t in result["targets"]
        ]
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "gpu-check")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all of it")
    parser.add_argument("--only", nargs="+", choices=[stage.name for stage in stages("cuda")])
    options = parser.parse_args()

    import torch

    if not torch.cuda.is_available():
        print("error: PyTorch sees no CUDA GPU here: run it on a machine with one", file=sys.stderr)
        return 2
    plan = [stage for stage in stages("cuda") if stage.name in (options.only or [stage.name])]
    if options.only:  # they then share all of the time
        plan = [stage._replace(seconds=options.seconds) for stage in plan]
    summary = run(plan, options.out.absolute(), options.seconds)
    print(f"The logs and figures are in {options.out}")
    return int(
        any(s["outcome"] == "failed" or "FAILED" in s.get("tests", ()) for s in summary.values())
    )


if __name__ == "__main__":
    sys.exit(main())
