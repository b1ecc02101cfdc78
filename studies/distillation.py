"""Whether a three-step FP4 student beats its teacher at three steps, and keeps its variety.

    python studies/distillation.py bikes.mp4 bigbuckbunny.mp4 carphone_pristine.mp4

Stretches of the videos all get one caption, so that the noise alone decides which clip a sample
shows. For each seed it trains `nano` on them, and distills that. The same command resumes.
"""

import argparse
import json
import time
from collections import Counter
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

import av
import numpy as np
import torch

import videodit
from videodit import Model
from videodit.core.console import print_table, silenced
from videodit.evaluation.frechet import Features, Moments, Statistics
from videodit.files.checksums import digest_of
from videodit.inference.validation_set import ValidationSet
from videodit.media.similarity import nearest
from videodit.media.write import write_mp4

CAPTION = "real footage"
SHARED = [
    "data.height=64", "data.width=64", "data.batch_size=4", "validation.every=0",
    "precision.compute_dtype=fp32",
]  # fmt: skip
TEACHER = ["trainer.max_steps=3000"]
STUDENT = ["method=dmd2", "precision=nvfp4_qat"]
COLUMNS = {"fd_dinov2": ".1f", "nearest_ms_ssim": ".3f", "clips": ".1f", "commonest": ".0%"}


def cut_clips(videos: list[Path], folder: Path, starts: list[float]) -> Path:
    """Write nine frames of each video from each of `starts`, which are shares of its length."""
    for video in videos:
        with av.open(video) as container:
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        for first in (int(start * (len(frames) - 9)) for start in starts):
            if not (clip := folder / f"{video.stem}-{first}.mp4").exists():
                write_mp4(clip, torch.from_numpy(np.stack(frames[first : first + 9])), 16)
                clip.with_suffix(".txt").write_text(CAPTION)
    return folder


def train(folder: Path, overrides: list[str]) -> Path:
    folder /= digest_of(overrides)[:12]
    videodit.train(videodit.compose([*overrides, "callbacks.progress=null", f"run.dir={folder}"]))
    return folder


class Judge:
    """A scorer of a model's samples against the real clips that it was trained on."""

    def __init__(self, model: Model, network: str, samples: int) -> None:
        validation_set = ValidationSet.open(model.config, model.compute)
        pixels = (getattr(clip, "pixels") for clip, _ in validation_set.clips(2**31))  # noqa: B009
        self.clips, self._samples = dict(enumerate(pixels)), samples
        self._features = Features("--network", network, model.compute.device)
        self._real = self._statistics(list(self.clips.values()))

    def score(self, model: Model, **sampler: Any) -> dict[str, float]:
        videos, seconds = [], []
        started = time.perf_counter()
        for video in model.sample_each([CAPTION] * self._samples, **sampler):
            videos.append(video.pixels)
            finished = time.perf_counter()
            seconds.append(finished - started)
            started = finished
        matches = [nearest(video, self.clips) for video in videos]
        counts = Counter(match.number for match in matches)
        return {
            "fd_dinov2": self._real.distance(self._statistics(videos)),
            "nearest_ms_ssim": fmean(match.ms_ssim for match in matches),
            "clips": len(counts),
            "commonest": max(counts.values()) / len(videos),
            "seconds": median(seconds),
        }

    def _statistics(self, videos: list[torch.Tensor]) -> Statistics:
        moments = Moments(self._features.width)
        for video in videos:
            moments.add(self._features(video[::2]))
        return moments.statistics()


def measure(
    out: Path, shared: list[str], student_settings: list[str], network: str, samples: int
) -> dict[str, dict[str, float]]:
    taught = train(out, [*shared, *TEACHER])
    distilled = train(out, [*shared, *STUDENT, f"init_from={taught}", *student_settings])
    teacher, student = videodit.load(taught), videodit.load(distilled)
    few, judge = student.config.validation, Judge(teacher, network, samples)
    as_student = few.model_dump(include={"solver", "steps", "sigmas", "shift"})
    return {
        f"teacher, {teacher.config.validation.steps} steps": judge.score(teacher),
        f"teacher, {few.steps} Euler steps": judge.score(teacher, steps=few.steps),
        "teacher, the student's sampler": judge.score(teacher, **as_student),
        "student": judge.score(student),
    }


def rows(results: list[dict[str, dict[str, float]]]) -> list[list[str]]:
    """Return the table's rows: means, with the standard deviation over the seeds."""

    def spread(values: list[float], style: str) -> str:
        return f"{fmean(values):{style}}" + (f" ± {stdev(values):{style}}" if values[1:] else "")

    full = next(iter(results[0]))
    return [
        [
            arm,
            *(spread([r[arm][key] for r in results], style) for key, style in COLUMNS.items()),
            spread([r[full]["seconds"] / r[arm]["seconds"] for r in results], ".1f"),
        ]
        for arm in results[0]
    ]


def main(arguments: list[str] | None = None) -> list[dict[str, dict[str, float]]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("videos", type=Path, nargs="+")
    parser.add_argument("--starts", type=float, nargs="+", default=[0.3, 1.0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--samples", type=int, default=60)
    parser.add_argument("--network", default="facebook/dinov2-small")
    parser.add_argument("--student", nargs="*", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/distillation"))
    options = parser.parse_args(arguments)

    out = options.out.absolute()
    name = digest_of([video.name for video in options.videos], options.starts)[:12]
    clips, results = cut_clips(options.videos, out / f"clips-{name}", options.starts), []
    for seed in options.seeds:
        shared = [*SHARED, f"data.train={clips}", f"seed={seed}"]
        with silenced(True):
            results.append(measure(out, shared, options.student, options.network, options.samples))
        print(json.dumps({"seed": seed} | results[-1]), flush=True)
    print_table("Distillation", ["", *COLUMNS, "speed-up"], rows(results))
    return results


if __name__ == "__main__":
    main()
