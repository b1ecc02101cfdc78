"""Each cache's speed-up, and its MS-SSIM against the video that is sampled without one.

python studies/step_caches.py RUN --prompt "A fox" --steps 50 --guidance 3 --shift 5
"""

import argparse
import time
from statistics import fmean, median
from typing import Any

import videodit
from videodit.core.console import print_table
from videodit.media.similarity import ms_ssim

CACHES = ("none", "cfg", "sen")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", help="as `videodit sample` takes it")
    parser.add_argument("--prompt", action="append", required=True)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--guidance", type=float, default=3.0)
    parser.add_argument("--shift", type=float, default=5.0)
    parser.add_argument("--seeds", type=int, default=4)
    options = parser.parse_args()
    model, passes = videodit.load(options.model), list[Any]()
    model.denoiser.register_forward_hook(lambda *_: passes.append(None))
    settings = {key: getattr(options, key) for key in ("steps", "guidance", "shift")}
    model.sample(options.prompt[0], steps=1)  # the encoders load

    found: dict[str, list[tuple[float, int, float]]] = {cache: [] for cache in CACHES}
    for prompt, seed in ((p, s) for p in options.prompt for s in range(options.seeds)):
        videos = {}
        for cache in CACHES:  # in turn, so that a busy machine slows all of them alike
            passes.clear()
            started = time.perf_counter()
            videos[cache] = model.sample(prompt, seed=seed, cache=cache, **settings).pixels
            seconds = time.perf_counter() - started
            found[cache].append((seconds, len(passes), ms_ssim(videos[cache], videos["none"])))
    rows = []
    for cache, own in found.items():
        speed_up = median(
            plain[0] / each[0] for plain, each in zip(found["none"], own, strict=True)
        )
        _, counts, scores = zip(*own, strict=True)
        rows.append(
            [
                cache,
                f"{fmean(counts):.1f}",
                f"{speed_up:.2f}x",
                f"{fmean(scores):.4f}",
                f"{min(scores):.4f}",
            ]
        )
    print_table("Caches", ["cache", "passes", "speed-up", "MS-SSIM", "at worst"], rows)


if __name__ == "__main__":
    main()
