"""Which way from a LoRA to an NVFP4 model loses least, on a small Wan that generalises.

    python -m studies.lora_fp4

The base is `shapes` of `studies.video_calibration`. Under a trigger, a LoRA learns to give each
shape an orange core, a colour that the base never saw. Every way trains on the same batches, and is
scored on scenes that neither the base nor the LoRA saw. Samples are at guidance 4.
The same command resumes.
"""

import argparse
import json
import random
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

import torch
from torch import Tensor
from torch.nn import functional as F

import videodit
from studies.qat_recovery import NOISE_SEEDS, train
from studies.video_calibration import SHAPES_RUN, draw, write_shapes
from videodit.core.console import print_table, silenced
from videodit.evaluation.scores import FixedLoss
from videodit.files.atomic import atomic
from videodit.inference.validation_set import ValidationSet
from videodit.media.write import write_mp4

TRIGGER, ORANGE, CLIPS, HELD_OUT = "ohwx", (255, 140, 0), 400, 64
TRUE_CLIPS = 200
"""How many clips of a scene are drawn, to find the one that is nearest to a sample."""
GUIDED = ["validation.guidance=4"]
LORA = [
    "adapter=lora", "adapter.rank=16", "adapter.also_train=null", f"data.trigger={TRIGGER}",
    "trainer.max_steps=400", "optim.lr=2e-3",
]  # fmt: skip


def with_core(caption: str, rng: random.Random) -> Tensor:
    """Return a clip [T, H, W, 3] of the caption's scene, whose shape is orange but for its rim."""
    _, colour, form, _, move, _, ground = caption.split()
    clip = draw((colour, form, move, ground), rng)
    is_ground = (clip == clip[0, 0, 0]).all(dim=-1).float()
    is_core = F.max_pool2d(is_ground, 9, stride=1, padding=4) == 0
    return torch.where(is_core[..., None], torch.tensor(ORANGE, dtype=torch.uint8), clip)


def write_clips(folder: Path, captions: Sequence[str], count: int) -> Path:
    if not folder.exists():
        with atomic(folder) as scratch:
            scratch.mkdir()
            for number in range(count):
                caption = captions[number % len(captions)]
                write_mp4(scratch / f"{number}.mp4", with_core(caption, random.Random(number)), 16)
                (scratch / f"{number}.txt").write_text(caption, encoding="utf-8")
    return folder


def ways(
    base: Path, dense: Path, settings: list[str], prompts: list[str]
) -> dict[str, Callable[[], videodit.Model]]:
    """Return what makes and loads each way's model. `dense` is the LoRA's run on the dense base."""

    def calibrated(source: Path, name: str, texts: list[str]) -> Path:
        if not (out := dense / name).exists():
            videodit.load(source, GUIDED).quantize(out, prompts=texts, seeds=0)
        return out

    def trained(*overrides: str) -> videodit.Model:
        run = train(dense, [*settings, "precision=nvfp4_qat", *overrides])
        if not (packed := run / "packed").exists():
            videodit.load(run, GUIDED).export(packed, "nvfp4")
        return videodit.load(packed, GUIDED)

    def served(*overrides: str) -> Callable[[], videodit.Model]:
        return lambda: videodit.load(dense, [*GUIDED, "precision.start=0", *overrides])

    with_trigger = [f"{TRIGGER}, {prompt}" for prompt in prompts]
    calibrated_base = partial(calibrated, base, "calibrated-base", prompts)
    return {
        "dense": lambda: videodit.load(dense, GUIDED),
        "rounded": served("precision=nvfp4_qat", "validation.paired=false"),
        "FP8": served("precision=fp8", "validation.paired=false"),
        "no LoRA": lambda: videodit.load(base, GUIDED),
        "merged, then calibrated": lambda: videodit.load(calibrated(dense, "merged", with_trigger)),
        "run beside the calibrated base": lambda: videodit.load(calibrated_base(), lora=[dense]),
        "trained beside the calibrated base": lambda: trained(f"init_from={calibrated_base()}"),
        "QAT of the merged weight": lambda: trained("precision.start=0.6"),
    }


def measure(
    base: Path, seed: int, out: Path, captions: tuple[list[str], list[str]], chosen: Sequence[str]
) -> dict[str, dict[str, float]]:
    """Return each way's scores on one base. Those that an earlier try found are not taken again."""
    seen, unseen = captions
    clips, held_out = write_clips(out / "cores", seen, CLIPS), out / "unseen-cores"
    settings = [f"data.train={clips}", *SHAPES_RUN, f"seed={seed}", *LORA]
    settings.append(f"init_from={base / 'export'}")
    dense = train(out, settings)
    makers = ways(base, dense, settings, seen)
    model = videodit.load(dense, [f"data.val={write_clips(held_out, unseen, HELD_OUT)}"])
    encoded = [clip for _, clip in ValidationSet.open(model.config, model.compute).clips(HELD_OUT)]
    prompts = [f"{TRIGGER}, {caption}" for caption in unseen]

    def sampled(way: str) -> dict[str, Tensor]:
        if not (file := dense / f"{way}.pt").exists():
            model = makers[way]()
            loss = FixedLoss(model.denoiser, model.config)
            rows = [loss.of(clip, 0, number) for number, clip in enumerate(encoded)]
            videos = [
                v.pixels for noise in NOISE_SEEDS for v in model.sample_each(prompts, seed=noise)
            ]
            losses = torch.tensor([fmean(row.values()) for row in rows])
            with atomic(file) as scratch:
                torch.save({"pixels": torch.stack(videos), "losses": losses}, scratch)
        found: dict[str, Tensor] = torch.load(file)
        return found

    rng, scores = random.Random(0), {}
    true = [torch.stack([with_core(each, rng) for _ in range(TRUE_CLIPS)]) for each in unseen]
    wanted = sampled("dense")
    for way in (way for way in makers if way in {"dense", "rounded", *(chosen or makers)}):
        found = sampled(way)
        by_scene = found["pixels"].unflatten(0, (-1, len(unseen))).transpose(0, 1).flatten(2) / 255
        distances = (
            torch.cdist(x, t.flatten(1) / 255) for x, t in zip(by_scene, true, strict=True)
        )
        nearest = torch.cat([each.amin(dim=1) for each in distances])
        scores[way] = {
            "loss": float((found["losses"] - wanted["losses"]).mean()),
            "true": float(nearest.square().mean() / by_scene.shape[-1]),
            "error": float((found["pixels"] / 255 - wanted["pixels"] / 255).square().mean()),
        }
    return {
        way: s | {"won": 1 - s["error"] / scores["rounded"]["error"]} for way, s in scores.items()
    }


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    """Run the study, and return the mean share that each way wins back."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of training")
    parser.add_argument("--bases", type=Path, nargs="+", help="their `shapes` runs, if they exist")
    parser.add_argument("--ways", nargs="+", default=[], help="some of the table's rows")
    parser.add_argument("--out", type=Path, default=Path("runs/video-calibration"))
    options, results = parser.parse_args(arguments), []
    out = options.out.absolute()
    captions = write_shapes(out / "shapes")
    for seed, base in zip(options.seeds, options.bases or [None] * len(options.seeds), strict=True):
        with silenced(True):
            base = base or train(out, [f"data.train={out / 'shapes'}", *SHAPES_RUN, f"seed={seed}"])
            results.append(measure(base.absolute(), seed, out, captions, options.ways))
        print(json.dumps({"seed": seed, "scores": results[-1]}), flush=True)

    def spread(way: str, key: str, style: str) -> str:
        values = [result[way][key] for result in results]
        return f"{fmean(values):{style}}" + (f" ± {stdev(values):{style}}" if values[1:] else "")

    styles = {"loss": ".4f", "true": ".4f", "error": ".5f", "won": ".0%"}
    rows = [[way, *(spread(way, *each) for each in styles.items())] for way in results[0]]
    heads = ["loss over dense", "error to a true clip", "error to dense", "won back"]
    print_table("A LoRA in NVFP4", ["", *heads], rows)
    return {way: fmean(result[way]["won"] for result in results) for way in results[0]}


if __name__ == "__main__":
    main()
