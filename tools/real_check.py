"""`make real-check MODEL=ID`: does videodit work on a real model, and does `plan` tell the truth?

It compares the model with stock diffusers, takes a few LoRA and QAT steps, and quantizes quickly.
Each stage is a process, so one that fails costs only itself. After each, `index.html` and
`summary.json` are written again, and the same command goes on with the stages that are left.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import torch

from tools.against_diffusers import errors
from videodit.cli.main import main as command
from videodit.config.overrides import key_of, quoted_text
from videodit.config.serving import compose_for_pretrained
from videodit.core.device import Compute, peak_memory
from videodit.core.errors import UserError
from videodit.core.version import __version__
from videodit.evaluation.compare import short_name
from videodit.files import outputs
from videodit.files.atomic import write_text
from videodit.media import html
from videodit.runs.folder import parse_rows

ROOT = Path(__file__).parents[1]
SHORTER = ["data.frames=33", "validation.steps=20"]
_TRAINING = [
    "data.demo_clips=1", "trainer.max_steps=6", "trainer.devices=1", "log.every=1",
    "validation.every=0", "callbacks.export=null", "checkpoint.optimizer=false",
]  # fmt: skip
TRAINED = {"LoRA": ["adapter=lora"], "QAT": ["precision=nvfp4_qat"]}
Stage = dict[str, Any]


def plans(model: str, overrides: Sequence[str], out: Path, gpu: str | None) -> dict[str, Stage]:
    """Return each stage's `videodit` command, and what `plan` says of it on this or another GPU."""
    config = compose_for_pretrained(model, overrides)
    if config.task.label != "t2v" or not config.model.pretrained:
        raise UserError(f"{model} is not a pretrained text-to-video model: give one")
    base = [f"model={config.model.family}", f"model.variant={vars(config.model)['variant']}"]
    base += [f"model.pretrained={quoted_text(config.model.pretrained)}"]
    on_cpu = [] if gpu or torch.cuda.is_available() else ["trainer.accelerator=cpu"]

    def plan(name: str, *words: str) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            file, card = Path(folder, "plan.json"), [f"--gpu={gpu}"] if gpu else []
            if command(["plan", *words, *card, f"--json={file}"]):
                raise UserError(f"there is no plan for {name}: see above")
            return dict(json.loads(file.read_bytes()))

    stages: dict[str, Stage] = {"diffusers": {}}
    for name, own in TRAINED.items():
        words = _merged(base, _TRAINING, own, on_cpu, overrides)
        if not (found := plan(name, *words)).get("fits", True) and found["advice"]["fits"]:
            found = plan(name, *(words := _merged(words, found["advice"]["overrides"])))
        hours = found["estimated_hours"]
        stages[name] = {
            "command": ["train", *words, f"run.dir={quoted_text(str(out / name))}"],
            "fits": found.get("fits", True),
            "plan": {
                "seconds": hours and 3600 * sum(hours.values()),
                "step_seconds": found["estimated_step_seconds"],
                "gpu_bytes": found["gpu_bytes"],
                "host_bytes": found["node_bytes"],
            },
        }
    words = ["quantize", model, str(out / "packed"), *overrides, "--effort=quick", "--devices=1"]
    stages["quantize"] = {"command": [*words, "--force"]}
    if not on_cpu:
        found = plan("quantize", *base, *overrides, "--quantize=quick")
        seconds = sum(phase["seconds"] or 0 for phase in found["phases"].values())
        sizes = {"gpu_bytes": found["gpu_bytes"], "host_bytes": found["node_bytes"]}
        stages["quantize"]["plan"] = {"seconds": seconds or None} | sizes
    return stages


def check(model: str, overrides: Sequence[str], out: Path) -> dict[str, Any]:
    """Run the stages that `out` does not have yet, and return what `summary.json` holds."""
    made_from, file = [model, *overrides, __version__], out / "summary.json"
    earlier = json.loads(file.read_bytes()) if file.exists() else {}
    if earlier.get("made_from", made_from) != made_from:
        raise UserError(f"{out} holds the check of another model or settings: give another --out")
    if not earlier:
        outputs.check_new(out)
    stages, done = plans(model, overrides, out, None), earlier.get("stages", {})
    stages |= {name: own for name, own in done.items() if own.get("outcome") == "passed"}
    summary = {"made_from": made_from, "torch": torch.__version__, "stages": stages}
    summary["device"] = Compute.resolve("auto", "auto").device_name
    write_text(file, json.dumps(summary, indent=2))
    if seconds := planned_seconds(stages):
        print(f"By the plans it takes {seconds / 60:.0f} minutes, besides downloads and loading.")

    for name, stage in stages.items():
        if not stage.get("fits", True):
            stage["outcome"] = "does not fit, by its plan"
        elif "outcome" not in stage:
            print(f"{name}: its log is {out / name}.log", flush=True)
            if name in TRAINED:  # a failed one would resume, and be timed on fewer steps
                shutil.rmtree(out / name, ignore_errors=True)
            if "command" in stage:
                stage |= _in_a_process(out / f"{name}.log", command, stage["command"])
            else:
                stage |= _in_a_process(out / f"{name}.log", errors, model, overrides, out)
            stage |= _results(name, stage.pop("result", 1), out)
        print(f"{name}: {stage['outcome']}", flush=True)
        write_text(file, json.dumps(summary, indent=2))
        page = html.render("real_check.html", model=short_name(model), **summary)
        write_text(out / "index.html", page)
    return summary


def planned_seconds(stages: dict[str, Stage]) -> float:
    return sum(stage.get("plan", {}).get("seconds") or 0 for stage in stages.values())


def _merged(*lists: Sequence[str]) -> list[str]:
    """Return the overrides, with only the last one of each key."""
    return list({key_of(word): word for words in lists for word in words}.values())


def _in_a_process(log: Path, work: Callable[..., Any], *arguments: Any) -> Stage:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_measured, log, work, *arguments).result()
        except Exception as error:  # which carries the process's traceback as its cause
            with log.open("a") as file:
                print(error.__cause__ or error, file=file)
            return {}


def _measured(log: Path, work: Callable[..., Any], *arguments: Any) -> Stage:
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    started, result = time.monotonic(), work(*arguments)
    gpu = torch.cuda.max_memory_reserved() if torch.cuda.is_available() else None
    sizes = {"gpu_bytes": gpu, "host_bytes": peak_memory(torch.device("cpu"))}
    return {"result": result, "measured": {"seconds": time.monotonic() - started} | sizes}


def _results(name: str, result: Any, out: Path) -> Stage:
    """Return a stage's outcome, and the figures that it left."""
    if isinstance(result, list):
        is_near = all(each["error"] <= each["limit"] for each in result)
        return {"outcome": "passed" if is_near else "differs", "errors": result}
    if result:
        lines = (out / f"{name}.log").read_text(errors="replace").strip().splitlines()
        return {"outcome": "failed", "last_lines": lines[-8:]}
    if name not in TRAINED:
        report = json.loads((out / "packed-report/report.json").read_bytes())
        return {"outcome": "passed", "findings": [*report["findings"], report["verdict"]]}
    rows = parse_rows((out / name / "metrics.jsonl").read_bytes())
    rows = [row for row in rows if "perf/step_time" in row]
    shutil.rmtree(out / name / "checkpoints")  # which are gigabytes, and of no use
    losses = [row.get("train/loss") for row in rows]
    return {
        "outcome": "passed" if all(isinstance(x, float) and x < 1e4 for x in losses) else "failed",
        "losses": losses,
        "step_seconds": median(row["perf/step_time"] for row in rows[1:] or rows),
    }


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a variant, a Hub id or a pipeline's folder")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for every stage")
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "real-check")
    options = parser.parse_intermixed_args(arguments)
    out = options.out.absolute()
    try:
        summary = check(options.model, _merged(SHORTER, options.overrides), out)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"Open {out / 'index.html'}")
    return int(any(s["outcome"] in ("failed", "differs") for s in summary["stages"].values()))


if __name__ == "__main__":
    sys.exit(main())
