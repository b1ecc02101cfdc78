"""How much of PTQ's MS-SSIM loss QAT wins back at an equal number of steps.

    python studies/qat_recovery.py --clip bikes.mp4 --clip "bikes.mp4 data.window=center"
    python studies/qat_recovery.py --clip my.mp4 --seeds 0 --variant precision.backward=dequantized

For each clip and seed it trains `nano` dense, and once for each variant with QAT. PTQ is the dense
model under that variant's own quantizer. The same command resumes.
"""

import argparse
import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev

import videodit
from videodit.config.identity import training_keys
from videodit.core.console import print_table, silenced
from videodit.files.checksums import digest_of
from videodit.files.store import Store
from videodit.runs.checkpoints import step_name
from videodit.runs.folder import parse_rows
from videodit.runs.record import IN_CHECKPOINT, Record
from videodit.runs.settings import with_start

NOISE_SEEDS = (0, 1, 2)
FORK_POINTS = 10
QUIET = ["validation.every=0", "callbacks.progress=null"]


def fork_interval(steps: int) -> int:
    """Return the steps between the checkpoints that `train` saves."""
    return max(1, steps // FORK_POINTS)


def train(out: Path, overrides: list[str], dense: Path | None = None) -> Path:
    """Train a run and return its folder.

    Until quantization starts, a QAT run equals its `dense` twin, so it resumes from that one.
    """
    config = with_start(videodit.compose([*overrides, *QUIET]))
    folder = out / digest_of(training_keys(config), config.callbacks)[:12]
    steps = config.trainer.max_steps
    every = fork_interval(steps)
    dense_steps = config.precision.steps_before_qat(steps)
    shared = dense_steps // every * every
    if dense and shared and not folder.exists():
        staging = out / f".{folder.name}"
        shutil.rmtree(staging, ignore_errors=True)
        fork = Path("checkpoints", step_name(shared))
        shutil.copytree(dense / fork, staging / fork)
        record = Record.load(Store.at(dense / fork), IN_CHECKPOINT)
        assert record is not None
        record = replace(record, training_keys=training_keys(config), dense_steps=dense_steps)
        record = replace(record, config=config.model_dump(mode="json"))
        (staging / fork / IN_CHECKPOINT).write_bytes(record.dumps())
        staging.rename(folder)
    saving = [f"checkpoint.every={every}", f"checkpoint.keep={1 if dense else 0}"]
    videodit.train(videodit.compose([*overrides, *QUIET, *saving, f"run.dir={folder}"]))
    return folder


def score(run: Path, overrides: list[str]) -> float:
    """Return the MS-SSIM of a run's export in these overrides' precision, over several noises."""
    frozen = [
        f"init_from={run / 'export'}",
        "optim.lr=0",
        "trainer.max_steps=1",
        "precision.start=0",
    ]
    frozen += ["checkpoint.every=0", "validation.every=1"]
    scores, name = [], digest_of(training_keys(videodit.compose(overrides)))[:8]
    for seed in NOISE_SEEDS:
        folder = run / f"score-{name}-{seed}"
        settings = [*overrides, *frozen, f"validation.seed={seed}", f"run.dir={folder}"]
        videodit.train(videodit.compose(settings))
        scores.append(parse_rows((folder / "metrics.jsonl").read_bytes())[0]["val/ms_ssim"])
    return fmean(scores)


def measure(out: Path, shared: list[str], variant: list[str]) -> dict[str, float]:
    dense = train(out, shared)
    quantized = [*shared, "precision=nvfp4_qat", *variant]
    qat = train(out, quantized, dense)
    arms = {"dense": (dense, shared), "ptq": (dense, quantized), "qat": (qat, quantized)}
    return {name: score(run, overrides) for name, (run, overrides) in arms.items()}


def summary(results: list[dict[str, float]]) -> list[str]:
    """Return a row's cells: means, with the standard deviation over the seeds."""

    def spread(values: list[float], style: str) -> str:
        return f"{fmean(values):{style}}" + (f" ± {stdev(values):{style}}" if values[1:] else "")

    shares = [(r["qat"] - r["ptq"]) / (r["dense"] - r["ptq"]) for r in results]
    arms = [spread([r[arm] for r in results], ".4f") for arm in ("dense", "ptq", "qat")]
    return [*arms, spread(shares, ".0%")]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--clip", action="append", required=True, help="a video, then overrides")
    parser.add_argument("--variant", action="append", help="the QAT run's precision keys")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/qat-recovery"))
    options = parser.parse_args()
    for override in shlex.split(" ".join(options.variant or [])):
        if not override.startswith("precision."):
            parser.error(f"{override} would help only QAT: put it after the video in --clip")
        if override == "precision.activation_scale=static":
            parser.error("static scales are not supported, since PTQ is given no calibration")
    rows = []
    for clip in options.clip:
        video, *extra = shlex.split(clip)
        for variant in options.variant or [""]:
            results = []
            for seed in options.seeds:
                shared = [f"data.train={video}", *extra, f"seed={seed}"]
                with silenced(True):
                    results.append(measure(options.out.absolute(), shared, shlex.split(variant)))
                print(
                    json.dumps({"clip": clip, "variant": variant, "seed": seed} | results[-1]),
                    flush=True,
                )
            rows.append(
                [" ".join([Path(video).name, *extra]), variant or "default", *summary(results)]
            )
    print_table("MS-SSIM", ["clip", "QAT", "dense", "PTQ", "QAT", "won back"], rows)


if __name__ == "__main__":
    main()
