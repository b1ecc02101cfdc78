"""How much of rounding's loss pairing, `videodit quantize` and QAT win back on small models.

    python -m studies.video_calibration shapes --effort standard thorough --rank 4 --qat
    python -m studies.video_calibration shapes --negative-prompt "a white square moves up on grey"
    python -m studies.video_calibration shapes --model ltx2
    python -m studies.video_calibration clip my.mp4

`shapes` learns a few thousand drawn and captioned clips. It is sampled at guidance 4 on captions
that it never saw, and scored by the squared error against the dense sample of the same noise.
`clip` memorises one video, and has no guidance. It is calibrated on the shipped prompts, which say
nothing of it, and scored by MS-SSIM against it. Each share is of what unpaired rounding loses.
The same command resumes.
"""

import argparse
import json
import random
import shlex
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import fmean, stdev

import torch
from torch import Tensor

import videodit
from studies.qat_recovery import NOISE_SEEDS, train
from videodit.cluster.world import World
from videodit.core.console import print_table, silenced
from videodit.evaluation.evaluate import evaluate
from videodit.files.atomic import atomic, write_text
from videodit.files.checksums import digest_of
from videodit.inference.prompts import shipped_prompts
from videodit.media.write import write_mp4

ROUNDED = ["precision=nvfp4_qat", "precision.start=0"]
TEACHER_QAT = [
    *ROUNDED, "method.teacher_weight=1", "trainer.max_steps=400", "optim.weight_decay=0",
    "optim.warmup_steps=0.05", "optim.decay_fraction=0.5", "optim.betas=[0.9,0.999]",
    "validation.every=100",
]  # fmt: skip

SIDE, FRAMES, CLIPS, UNSEEN = 64, 5, 2400, 16
SHAPES_RUN = [
    f"data.height={SIDE}", f"data.width={SIDE}", f"data.frames={FRAMES}", "data.batch_size=8",
    f"data.keep_encoded={CLIPS}", "trainer.max_steps=2400", "optim.lr=1e-3",
    "data.caption_dropout=0.15",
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


def draw(scene: Scene, rng: random.Random, frames: int = FRAMES) -> Tensor:
    """Return a clip [T, H, W, 3] of the scene, with a random size and place."""
    colour, form, move, ground = scene
    radius, time = rng.uniform(11, 17), 3 * (torch.arange(frames) - frames // 2)[:, None, None]
    x0, y0 = (SIDE / 2 + rng.uniform(-8, 8) + speed * time for speed in _MOVES[move])
    x, y = torch.arange(SIDE) - x0, torch.arange(SIDE)[:, None] - y0
    inside = (radius - _FORMS[form](x, y)).clamp(0, 1)[..., None]
    behind, front = torch.tensor(_GROUNDS[ground]).float(), torch.tensor(_COLOURS[colour]).float()
    return behind.lerp(front, inside).round().byte()


def scenes() -> tuple[list[Scene], list[Scene], random.Random]:
    """Return the scenes to train on, those that are left out, and the source of the draws."""
    every, rng = list(product(_COLOURS, _FORMS, _MOVES, _GROUNDS)), random.Random(0)
    rng.shuffle(every)
    return every[UNSEEN:], every[:UNSEEN], rng


def write_shapes(folder: Path, frames: int = FRAMES) -> tuple[list[str], list[str]]:
    """Write the clips unless they are there. Return their captions, and those that are left out."""
    seen, unseen, rng = scenes()
    if not folder.exists():
        with atomic(folder) as scratch:
            scratch.mkdir()
            for number in range(CLIPS):
                scene = seen[number % len(seen)]
                write_mp4(scratch / f"{number}.mp4", draw(scene, rng, frames), 16)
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


def against_dense(dense: Path, prompts: list[str], sampler: Sequence[str] = ()) -> Score:
    def sample(model: Path, overrides: Sequence[str]) -> Tensor:
        loaded = videodit.load(model, [*sampler, *overrides])
        videos = (video for seed in NOISE_SEEDS for video in loaded.sample_each(prompts, seed=seed))
        return torch.stack([video.pixels for video in videos]) / 255

    wanted = cache(lambda: sample(dense, []))

    def score(model: Path, overrides: Sequence[str]) -> float:
        if model == dense and not overrides:
            return 0.0
        return -float((sample(model, overrides) - wanted()).square().mean())

    return score


def measure(
    dense: Path,
    settings: list[str],
    sampler: list[str],
    prompts: list[str],
    score: Score,
    options: argparse.Namespace,
) -> dict[str, float]:
    """Return each way's score on one trained model. Under guidance, each is also scored paired."""
    folder = options.out / f"scores-{digest_of(str(dense), sampler, prompts)[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    (file := folder / "prompts.txt").write_text("\n".join(prompts), encoding="utf-8")

    def calibrated(effort: str, rank: int = 0) -> Path:
        if not (out := folder / f"{effort}-{rank}").exists():
            model = videodit.load(dense, sampler)
            model.quantize(out, prompts=file, effort=effort, rank=rank, seeds=0)
        return out

    def after_qat(*overrides: str) -> Path:
        teacher = [*TEACHER_QAT, f"roles.teacher.init_from={dense}", *sampler]
        return train(folder, [*settings, *teacher, *overrides]) / "export-nvfp4"

    def from_calibrated() -> Path:
        return after_qat(f"init_from={calibrated(options.effort[0], options.rank)}")

    ways: dict[str, tuple[Callable[[], Path], list[str]]] = {
        "rounded": (lambda: dense, ROUNDED),
        "FP8": (lambda: dense, ["precision=fp8", "precision.start=0"]),
    }
    for effort in options.effort:
        ways[effort] = partial(calibrated, effort), []
    if options.rank:
        ways[f"rank {options.rank}"] = partial(calibrated, options.effort[0], options.rank), []
    if options.qat:
        ways["QAT alone"] = partial(after_qat, f"init_from={dense}", f"optim.lr={options.lr}"), []
        ways["calibrated, then QAT"] = from_calibrated, []

    found = {"dense": score(dense, [])}
    for way, (model, overrides) in ways.items():
        for name, paired in {way: "false", f"{way}, paired": "true"}.items():
            if sampler or paired == "false":
                if not (kept := folder / f"{name}.json").exists():
                    value = score(model(), [*overrides, f"validation.paired={paired}"])
                    write_text(kept, json.dumps(value))
                found[name] = json.loads(kept.read_bytes())
    return found


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    """Run the study, and return the mean share that each way wins back."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("subject", choices=["clip", "shapes"])
    add("clip", nargs="?", default="", help="a video, then overrides")
    add("--effort", nargs="+", default=["standard"])
    add("--rank", type=int, default=0, help="also with a branch, at the first effort")
    add("--qat", action="store_true", help="also teacher QAT: alone, and from the first effort")
    add("--lr", type=float, default=1e-4, help="of QAT alone")
    add("--model", choices=["wan", "ltx2"], default="wan", help="of `shapes`")
    add("--negative-prompt", default="", help="of `shapes`")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of training")
    add("--runs", type=Path, nargs="+", help="their dense runs, if they exist")
    add("--out", type=Path, default=Path("runs/video-calibration"))
    options, results = parser.parse_args(arguments), []
    options.out, words = options.out.absolute(), shlex.split(options.clip)
    if (options.subject == "clip") != bool(words):
        parser.error("give a video after `clip`, and none after `shapes`")
    for seed, run in zip(options.seeds, options.runs or [None] * len(options.seeds), strict=True):
        with silenced(True):
            if words:
                settings = [f"data.train={words[0]}", *words[1:], f"seed={seed}"]
                dense = run or train(options.out, settings)
                found = measure(dense, settings, [], shipped_prompts(), against_its_clip, options)
            else:
                clips, frames, own = options.out / "shapes", FRAMES, []
                if options.model == "ltx2":
                    clips, frames = options.out / "shapes-9", 9
                    own = ["model=ltx2", "data.frames=9", "data.fps=16"]
                seen, unseen = write_shapes(clips, frames)
                settings = [f"data.train={clips}", *SHAPES_RUN, *own, f"seed={seed}"]
                dense = run or train(options.out, settings)
                sampler = ["validation.guidance=4"]
                sampler.append(f"validation.negative_prompt='{options.negative_prompt}'")
                score = against_dense(dense, unseen, sampler)
                found = measure(dense, settings, sampler, seen[:68], score, options)
        print(json.dumps({"seed": seed, "scores": found}), flush=True)
        results.append(found)

    def spread(values: list[float], style: str) -> str:
        return f"{fmean(values):{style}}" + (f" ± {stdev(values):{style}}" if values[1:] else "")

    rows, won = [], {}
    for way in results[0]:
        shares = [(r[way] - r["rounded"]) / (r["dense"] - r["rounded"]) for r in results]
        rows.append([way, spread([abs(r[way]) for r in results], ".4g"), spread(shares, ".0%")])
        won[way] = fmean(shares)
    print_table(options.subject, ["", "MS-SSIM" if words else "squared error", "won back"], rows)
    return won


if __name__ == "__main__":
    main()
