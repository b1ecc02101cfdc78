"""What the preservation loss and the guidance loss do to a LoRA of the small model.

python -m studies.lora_losses OUT --base A.mp4 B.mp4 --new C.mp4 --seeds 3

The base learns two clips, each under a caption. A LoRA then learns a third under a trigger.
For the guidance loss, the base first gets guidance built in, and a LoRA trains on its two clips.
"""

import argparse
import json
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev

import torch

import videodit
from studies.qat_recovery import train
from videodit.core.batch import Batch
from videodit.core.console import print_table
from videodit.core.seeding import Slot
from videodit.inference.validation_set import ValidationSet
from videodit.media.similarity import ms_ssim

CAPTIONS = ("a rabbit in a meadow", "cyclists in a street")
TRIGGER, GUIDANCE = "ohwx", 3
SIZE = ["data.frames=5", "data.height=64", "data.width=64", "validation.every=0"]
WAYS = {
    "plain": [],
    "preservation": ["method.preservation_weight=1"],
    "preservation, of the first caption": [
        "method.preservation_weight=1",
        f"method.preservation_prompts={json.dumps(CAPTIONS[:1])}",
    ],
}
GUIDED = [f"method.guidance={GUIDANCE}"]
GUIDED_WAYS = {"plain": [], "guidance": GUIDED}


@torch.no_grad()
def built_in_guidance(run: Path) -> float:
    """Return how far the text moves the velocity, as a multiple of what the true clip asks for."""
    model = videodit.load(run)
    found = ValidationSet.open(model.config, model.compute)
    _, clip = next(found.clips(1))
    along = length = 0.0
    for number, sigma in enumerate((0.5, 0.7, 0.9, 0.95, 0.99)):
        batch = Batch.collate([Slot(0, 0, number)], [clip], found.encoder.embed(""))
        problem = model.config.task.add_noise(batch, batch.noise(), torch.tensor([sigma]))
        no_text = replace(problem, conditions=problem.conditions | batch.negative)
        own, free = (p.predict(model.denoiser, "transformer")["video"] for p in (problem, no_text))
        wanted = problem.target["video"] - free
        along += float(((own - free) * wanted).sum())
        length += float(wanted.square().sum())
    return along / length


def measure(base: Path, tuned: Path) -> list[float]:
    """Return the MS-SSIM against the new clip, and against the base's sample of each caption."""
    before, after = videodit.load(base), videodit.load(tuned)
    target = videodit.samples(after.config)[0].pixels
    assert target is not None
    kept = [ms_ssim(after.sample(text).pixels, before.sample(text).pixels) for text in CAPTIONS]
    return [ms_ssim(after.sample(TRIGGER).pixels, target), *kept]


def write_base_clips(folder: Path, clips: Sequence[Path]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for clip, caption in zip(clips, CAPTIONS, strict=True):
        Path(shutil.copy(clip, folder)).with_suffix(".txt").write_text(caption)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("--base", type=Path, nargs=2, required=True, metavar="CLIP")
    parser.add_argument("--new", type=Path, required=True, metavar="CLIP")
    parser.add_argument("--steps", type=int, default=600, help="of the LoRA; the base has twice")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    clips = write_base_clips(options.out / "clips", options.base)
    learning = [f"data.train={clips}", "data.caption_dropout=0.2", "data.batch_size=2"]
    base = train(options.out, [*SIZE, *learning, f"trainer.max_steps={2 * options.steps}"])
    steps = f"trainer.max_steps={options.steps}"

    def loras(start: Path, settings: Sequence[str]) -> list[Path]:
        lora = [*SIZE, f"init_from={start}", "adapter=lora", "adapter.rank=32", steps, *settings]
        lora.append("adapter.also_train=null")  # as on a real model, only the LoRA trains
        return [train(options.out, [*lora, f"seed={seed}"]) for seed in range(options.seeds)]

    new, rows = [f"data.train={options.new}", f"data.trigger={TRIGGER}"], []
    for name, way in WAYS.items():
        scores = [measure(base, run) for run in loras(base, [*new, *way])]
        rows.append([name, *map(_spread, zip(*scores, strict=True))])

    guided = train(options.out, [*SIZE, *learning, f"init_from={base}", *GUIDED, steps])
    more = [["before", _spread([built_in_guidance(guided)])]]
    for name, way in GUIDED_WAYS.items():
        runs = loras(guided, [*learning, *way])
        more.append([name, _spread([built_in_guidance(run) for run in runs])])
    print_table("MS-SSIM", ["", "new clip", "first caption", "second caption"], rows)
    print_table("Built-in guidance", ["", "scale"], more)


def _spread(values: Sequence[float]) -> str:
    return f"{fmean(values):.2f}" + (f" ± {stdev(values):.2f}" if values[1:] else "")


if __name__ == "__main__":
    main()
