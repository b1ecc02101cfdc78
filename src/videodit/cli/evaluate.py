"""Score a model: prompt match, motion and flicker, and on clips MS-SSIM, the loss and FID."""

import json
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path

from videodit.cli.arguments import add_source
from videodit.cluster.placement import Launcher, Placement, fill_counts

EXAMPLES = """\
  videodit evaluate runs/my-run
  videodit evaluate packed/ data.val=held-out/ --out scores.json
  torchrun --nproc-per-node 8 -m videodit evaluate runs/my-run validation.clips=3000 \\
      validation.fid_network=facebook/dinov2-small validation.fid_statistics=real.npz
"""


def add_arguments(parser: ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write the scores, as JSON")
    parser.add_argument(
        "--videos", type=Path, metavar="DIR", help="keep the samples in a new folder"
    )
    parser.add_argument(
        "--offload", action="store_true", help="hold one block at a time on the device"
    )


def run(options: Namespace) -> None:
    from videodit.cluster.world import World
    from videodit.config.overrides import key_of
    from videodit.core.console import print_table, silenced
    from videodit.core.device import Compute
    from videodit.evaluation.evaluate import evaluate
    from videodit.files import outputs
    from videodit.inference.model import ServedModel
    from videodit.runs.saved import SavedModel

    saved = SavedModel.open(options.source, options.overrides, not options.no_ema)
    launcher = Launcher.detect()
    dtype, world = saved.config.precision.compute_dtype, World()
    compute = Compute.resolve(options.accelerator, dtype, launcher.local_task if launcher else 0)
    if launcher and launcher.tasks > 1:
        counts = fill_counts(None, None, 1)
        world = World.join(Placement.detect(*counts), compute.device, "gloo")
    with silenced(not world.is_rank_zero), ExitStack() as writing:
        videos = None
        if options.out:
            world.on_rank_zero(lambda: outputs.check_file(options.out))
        if options.videos:
            videos = world.on_rank_zero(
                lambda: writing.enter_context(outputs.folder(options.videos))
            )
        model = ServedModel(saved, compute, offload=options.offload)
        scores = evaluate(model, world, videos, {*map(key_of, options.overrides)})
        rows = [[key, f"{value:.5g}"] for key, value in scores.items()]
        print_table(f"{saved.describe()}; {model.describe()}", ["measure", "value"], rows)
    if options.out and world.is_rank_zero:
        outputs.write_text(options.out, json.dumps(scores, indent=2) + "\n")
