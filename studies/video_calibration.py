"""How much of rounding's loss `videodit quantize`, and QAT after it, win back on small Wans.

    python -m studies.video_calibration clip my.mp4 --qat prompts clips midway
    python -m studies.video_calibration clip "my.mp4 init_from=base/export adapter=lora"
    python -m studies.video_calibration shapes

`clip` memorises one video. It is calibrated on the shipped prompts, which say nothing of it, and
scored by MS-SSIM against it. `shapes` learns a few thousand drawn and captioned clips. It is scored
on captions that it never saw, by the squared error against the dense sample of the same noise.
QAT on `prompts` or `clips` follows the calibration of the finished model, with the dense teacher.
`midway` calibrates where a QAT run would begin to quantize, and trains on from there.
The same command resumes.
"""

import argparse
import json
import random
import shlex
import sys
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean, stdev

import torch
from torch import Tensor

import videodit
from studies.qat_recovery import NOISE_SEEDS, fork_interval, train
from videodit.cli.main import main as cli
from videodit.cluster.world import World
from videodit.core.console import print_table, silenced
from videodit.evaluation.evaluate import evaluate
from videodit.files.atomic import atomic
from videodit.inference.prompts import shipped_prompts
from videodit.media.write import write_mp4
from videodit.runs.checkpoints import step_name

ROUNDED = ["precision=nvfp4_qat", "precision.start=0"]
TEACHER_QAT = [
    *ROUNDED, "method.teacher_weight=1", "trainer.max_steps=400",
    "optim.weight_decay=0", "optim.warmup_steps=10", "optim.decay_fraction=0.9",
    "optim.betas=[0.9,0.99]",
]  # fmt: skip
_QAT_WAYS = {
    "prompts": "then QAT on prompts",
    "clips": "then QAT on clips",
    "midway": "calibrated midway through QAT",
}

SIDE, FRAMES, CLIPS, UNSEEN = 64, 5, 2400, 16
SHAPES_RUN = [
    f"data.height={SIDE}", f"data.width={SIDE}", f"data.frames={FRAMES}", "data.batch_size=8",
    f"data.keep_encoded={CLIPS}", "trainer.max_steps=2400", "optim.lr=1e-3",
]  # fmt: skip
_COLOURS = {
    "red": (230, 40, 40), "green": (40, 200, 70), "blue": (50, 90, 240), "yellow": (240, 220, 50),
    "white": (245, 245, 245), "purple": (170, 60, 210),
}  # fmt: skip
_GROUNDS = {"black": (10, 10, 10), "grey": (110, 110, 110), "navy": (15, 25, 80)}
_MOVES = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
_FORMS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {  # each is 1 on its outline
    "circle": torch.hypot,
    "square": lambda x, y: 1.15 * torch.maximum(x.abs(), y.abs()),
    "diamond": lambda x, y: 0.85 * (x.abs() + y.abs()),
}
Scene = tuple[str, str, str, str]


def caption(scene: Scene) -> str:
    return "a {} {} moves {} on {}".format(*scene)


def draw(scene: Scene, rng: random.Random) -> Tensor:
    """Return a clip [T, H, W, 3] of the scene, with a random size and place."""
    colour, form, move, ground = scene
    radius, time = rng.uniform(11, 17), 3 * (torch.arange(FRAMES) - FRAMES // 2)[:, None, None]
    x0, y0 = (SIDE / 2 + rng.uniform(-8, 8) + speed * time for speed in _MOVES[move])
    x, y = torch.arange(SIDE) - x0, torch.arange(SIDE)[:, None] - y0
    inside = (radius - _FORMS[form](x, y)).clamp(0, 1)[..., None]
    behind, front = torch.tensor(_GROUNDS[ground]).float(), torch.tensor(_COLOURS[colour]).float()
    return behind.lerp(front, inside).round().byte()


def write_shapes(folder: Path) -> tuple[list[str], list[str]]:
    """Write the clips unless they are there. Return their captions, and those that are left out."""
    scenes, rng = list(product(_COLOURS, _FORMS, _MOVES, _GROUNDS)), random.Random(0)
    rng.shuffle(scenes)
    unseen, seen = scenes[:UNSEEN], scenes[UNSEEN:]
    if not folder.exists():
        with atomic(folder) as scratch:
            scratch.mkdir()
            for number in range(CLIPS):
                scene = seen[number % len(seen)]
                write_mp4(scratch / f"{number}.mp4", draw(scene, rng), 16)
                (scratch / f"{number}.txt").write_text(caption(scene), encoding="utf-8")
    return list(map(caption, seen)), list(map(caption, unseen))


Score = Callable[[Path, Sequence[str]], float]
"""Scores a saved model under some overrides. Higher is better."""


def against_its_clip(model: Path, overrides: Sequence[str]) -> float:
    models = (
        videodit.load(model, [*overrides, f"validation.seed={seed}", "validation.loss_clips=0"])
        for seed in NOISE_SEEDS
    )
    return fmean(evaluate(each, World())["ms_ssim"] for each in models)


def against_dense(dense: Path, prompts: list[str]) -> Score:
    def sample(model: Path, overrides: Sequence[str]) -> Tensor:
        loaded = videodit.load(model, overrides)
        videos = (video for seed in NOISE_SEEDS for video in loaded.sample_each(prompts, seed=seed))
        return torch.stack([video.pixels for video in videos]) / 255

    wanted = sample(dense, [])
    return lambda model, overrides: -float((sample(model, overrides) - wanted).square().mean())


def command(*words: str | Path) -> None:
    if status := cli(list(map(str, words))):
        sys.exit(status)


def midway(dense: Path, settings: list[str]) -> tuple[Path, list[str]]:
    """Return the checkpoint where QAT would begin, and the overrides that train the rest."""
    config = videodit.compose([*settings, "precision=nvfp4_qat"])
    steps = config.trainer.max_steps
    every = fork_interval(steps)
    taken = max(1, config.precision.steps_before_qat(steps) // every) * every
    rest = [f"trainer.max_steps={steps - taken}", "optim.warmup_steps=0.01"]
    return dense / "checkpoints" / step_name(taken), [*ROUNDED, *rest, "optim.decay_fraction=0.98"]


def measure(
    dense: Path, settings: list[str], prompts: list[str], score: Score, options: argparse.Namespace
) -> list[dict[str, float]]:
    """Return the scores of one trained model, for each of its calibrations."""
    (file := dense / "prompts.txt").write_text("\n".join(prompts), encoding="utf-8")
    fixed, results = {"dense": score(dense, []), "rounded": score(dense, ROUNDED)}, []
    fixed["FP8"] = score(dense, ["precision=fp8", "precision.start=0"])

    def calibrated(source: Path, effort: str, seed: int, name: str = "") -> Path:
        if not (out := dense / f"{name}{effort}-{seed}").exists():
            flags = [f"--effort={effort}", "--seeds=0", f"validation.seed={seed}"]
            flags += [f"--prompts={file}"] if options.subject == "shapes" else []
            command("quantize", source, out, *flags)
        return out

    for seed in range(options.calibrations):
        results.append(found := dict(fixed))
        for effort in options.effort:
            found[effort] = score(out := calibrated(dense, effort, seed), [])
        found["with a dense last step"] = score(out, ["validation.dense_last_steps=1"])
        clips = [setting for setting in settings if setting.startswith("data.train=")]
        for kind in options.qat:
            if kind == "midway":
                checkpoint, qat = midway(dense, settings)
                qat.append(f"init_from={calibrated(checkpoint, effort, seed, 'midway-')}")
            else:
                qat = [*TEACHER_QAT, f"optim.lr={options.lr}", f"init_from={out}", "adapter=none"]
                qat.append(f"roles.teacher.init_from={dense}")
                qat += clips if kind == "clips" else [f"data.train={file}"]
            run = train(dense, [*settings, *qat])
            if not (packed := run / "packed").exists():
                command("export", run, packed, "--format=nvfp4")
            found[_QAT_WAYS[kind]] = score(packed, clips)
    return results


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    """Run the study, and return the mean share that each way wins back."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("subject", choices=["clip", "shapes"])
    parser.add_argument("clip", nargs="?", default="", help="a video, then overrides")
    parser.add_argument("--effort", nargs="+", default=["quick", "thorough"])
    parser.add_argument(
        "--qat", nargs="+", choices=_QAT_WAYS, default=[], help="with the last effort"
    )
    parser.add_argument("--lr", type=float, default=6e-4, help="of QAT with the teacher")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of training")
    parser.add_argument("--calibrations", type=int, default=1, help="of each, on other noise")
    parser.add_argument("--out", type=Path, default=Path("runs/video-calibration"))
    options, results = parser.parse_args(arguments), []
    out, words = options.out.absolute(), shlex.split(options.clip)
    if (options.subject == "clip") != bool(words):
        parser.error("give a video after `clip`, and none after `shapes`")
    for seed in options.seeds:
        with silenced(True):
            if options.subject == "shapes":
                seen, unseen = write_shapes(out / "shapes")
                settings = [f"data.train={out / 'shapes'}", *SHAPES_RUN, f"seed={seed}"]
                dense = train(out, settings)
                found = measure(dense, settings, seen[:28], against_dense(dense, unseen), options)
            else:
                settings = [f"data.train={words[0]}", *words[1:], f"seed={seed}"]
                dense, prompts = train(out, settings), shipped_prompts()[:24]
                found = measure(dense, settings, prompts, against_its_clip, options)
        print(json.dumps({"seed": seed, "scores": found}), flush=True)
        results += found

    def spread(values: list[float], style: str) -> str:
        return f"{fmean(values):{style}}" + (f" ± {stdev(values):{style}}" if values[1:] else "")

    rows, won = [], {}
    for way in results[0]:
        shares = [(r[way] - r["rounded"]) / (r["dense"] - r["rounded"]) for r in results]
        rows.append([way, spread([abs(r[way]) for r in results], ".4g"), spread(shares, ".0%")])
        won[way] = fmean(shares)
    metric = "squared error" if options.subject == "shapes" else "MS-SSIM"
    print_table(options.subject, ["", metric, "won back"], rows)
    return won


if __name__ == "__main__":
    main()
