"""A LoRA trained under QAT, beside one that is trained dense and quantized afterwards.

    python studies/lora_fp4.py --base bigbuckbunny.mp4 --clip bikes.mp4

It trains `nano` on the base clip, and then adapts that to the other clip with LoRA alone, once for
each seed and precision. Each score is of the merged export. The same command resumes.
"""

import argparse
from pathlib import Path

from qat_recovery import QUIET, score, summary

import videodit
from videodit.core.console import print_table, silenced


def train(folder: Path, overrides: list[str]) -> Path:
    videodit.train(videodit.compose([*overrides, *QUIET, f"run.dir={folder}"]))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--base", required=True, help="the video that the base model learns")
    parser.add_argument("--clip", required=True, help="the one that the adapter learns")
    parser.add_argument("--steps", type=int, default=800, help="of each adapter")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/lora-fp4"))
    options = parser.parse_args()
    out, results = options.out.absolute(), []
    dense = [f"data.train={options.clip}"]
    quantized = [*dense, "precision=nvfp4_qat", "precision.start=0"]
    with silenced(True):
        base = train(out / "base", [f"data.train={options.base}"])
        for seed in options.seeds:
            lora = ["adapter=lora", "adapter.rank=32", f"init_from={base / 'export'}"]
            lora += [f"trainer.max_steps={options.steps}", f"seed={seed}"]
            plain = train(out / f"dense-{seed}", [*dense, *lora])
            aware = train(out / f"qat-{seed}", [*quantized, *lora])
            arms = {"dense": (plain, dense), "ptq": (plain, quantized), "qat": (aware, quantized)}
            results.append({name: score(*arm) for name, arm in arms.items()})
    print_table("MS-SSIM", ["dense", "then quantized", "QAT", "won back"], [summary(results)])


if __name__ == "__main__":
    main()
