"""What sparse attention costs in held-out loss, on a small Wan that generalises.

    python -m studies.sparse_attention --sparsity 0.75

The clips are those of `studies.video_calibration shapes`, at 13x256x256, which is 16 tiles. Each
run trains from scratch on the same batches. The loss is on clips of scenes that it never saw.
The same command resumes.
"""

import argparse
import random
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from torch.nn import functional as F

import videodit
from studies.qat_recovery import train
from studies.video_calibration import caption, draw, scenes
from videodit.core.console import print_table, silenced
from videodit.evaluation.scores import FixedLoss
from videodit.files.atomic import atomic
from videodit.inference.validation_set import ValidationSet
from videodit.media.write import write_mp4

FRAMES, SIDE, CLIPS, HELD_OUT = 13, 256, 400, 16
RUN = [
    f"data.frames={FRAMES}", f"data.height={SIDE}", f"data.width={SIDE}", "optim.lr=1e-3",
    f"data.keep_encoded={CLIPS}", "data.hold_out=0", "callbacks.export=null",
]  # fmt: skip


def write_clips(folder: Path, own: Sequence[tuple[str, str, str, str]], count: int) -> Path:
    if not folder.exists():
        with atomic(folder) as scratch:
            scratch.mkdir()
            for number in range(count):
                small = draw(scene := own[number % len(own)], random.Random(number), FRAMES)
                clip = F.interpolate(small.permute(0, 3, 1, 2), SIDE, mode="bilinear")
                write_mp4(scratch / f"{number}.mp4", clip.permute(0, 2, 3, 1).contiguous(), 16)
                (scratch / f"{number}.txt").write_text(caption(scene), encoding="utf-8")
    return folder


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    """Run the study, and return each way's mean loss."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--sparsity", type=float, default=0.75)
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of training")
    parser.add_argument("--out", type=Path, default=Path("runs/sparse-attention"))
    options = parser.parse_args(arguments)
    out, (seen, unseen, _) = options.out.absolute(), scenes()
    clips = write_clips(out / "seen", seen, CLIPS)
    held_out = f"data.val={write_clips(out / 'unseen', unseen, HELD_OUT)}"
    sparse = [f"model.sparsity={options.sparsity}"]
    ways = {"dense": ([], []), "trained sparse": (sparse, []), "only run sparse": ([], sparse)}

    def loss(seed: int, in_training: list[str], afterwards: list[str]) -> float:
        own = [f"data.train={clips}", f"trainer.max_steps={options.steps}", f"seed={seed}"]
        with silenced(True):
            model = videodit.load(train(out, [*RUN, *own, *in_training]), [held_out, *afterwards])
            encoded = ValidationSet.open(model.config, model.compute).clips(HELD_OUT)
            fixed = FixedLoss(model.denoiser, model.config)
            return fmean(fmean(fixed.of(c, 0, n).values()) for n, (_, c) in enumerate(encoded))

    found = {way: fmean(loss(seed, *own) for seed in options.seeds) for way, own in ways.items()}
    rows = [[way, f"{x:.4f}", f"{x / found['dense'] - 1:+.1%}"] for way, x in found.items()]
    print_table(f"At sparsity {options.sparsity:g}", ["", "held-out loss", "over dense"], rows)
    return found


if __name__ == "__main__":
    main()
