"""What to tell a user whose command has run out of memory."""

import json
import os
import shlex
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from traceback import walk_tb
from typing import Any

from videodit.cluster.placement import Launcher

_GIB = 2**30
_PLAN_SECONDS = 300
_SMALLER = "fewer data.frames or a smaller data.height and data.width"
_FIXES = {
    "sample": "--offload, --tiled-decoding, fewer --frames or a smaller --height and --width",
    "quantize": f"--offload, --effort quick, fewer --samples, {_SMALLER}",
    "evaluate": f"--offload, validation.tiled_decoding=true, {_SMALLER}",
    "compare": f"--offload, validation.tiled_decoding=true, {_SMALLER}",
    "train": f"a lower data.batch_size or data.num_workers, adapter=lora, {_SMALLER}",
    "distill": f"a lower data.batch_size or data.num_workers, adapter=lora, {_SMALLER}",
    "encode": _SMALLER,
}


def explain_out_of_memory(error: Exception, options: Namespace) -> Iterator[str]:
    """Yield the lines of the message. For a run, the last ones wait for `videodit plan`."""
    on_gpu = any(
        word in f"{type(error)} {error}" for word in ("CUDA", "CUBLAS", "CUDNN", "OutOfMem")
    )
    fix = _FIXES.get(options.command, "a machine with more")
    yield f"error: the {'GPU' if on_gpu else 'host'} ran out of memory: try {fix}"
    if any(frame.f_code.co_name == "paired" for frame, _ in walk_tb(error.__traceback__)):
        yield "Guidance's two passes ran as one batch: validation.paired=false runs them in turn."
    if options.command != "train" or options.multirun:
        yield "`videodit plan`, given the model and the sizes, shows what each phase needs."
        return
    yield f"For each phase's needs: {shlex.join(['videodit', 'plan', *options.overrides])}"
    # Under a launcher the first rank to exit ends the others, so there is no time to ask.
    launcher = Launcher.detect()
    if (launcher and launcher.tasks != 1) or not (plan := _plan(options.overrides, on_gpu)):
        return
    if not (on_gpu and plan["gpu_bytes"]):
        yield f"It expects this run to need {plan['node_bytes'] / _GIB:.1f} GiB of each node."
        return
    needs = f"It expects this run to need {plan['gpu_bytes'] / _GIB:.1f} GiB of each GPU"
    if (advice := plan.get("advice")) is None:
        yield f"{needs}: see whether another process is using it."
    elif not advice["fits"]:
        yield f"{needs}, and finds no settings that fit and leave the training the same."
    else:
        steps = ["run `videodit encode` first"] if advice["encode_first"] else []
        steps += [f"add {shlex.join(advice['overrides'])}"] if advice["overrides"] else []
        yield f"{needs}. To make it fit, {', and '.join(steps)}"


def _plan(overrides: list[str], on_gpu: bool) -> dict[str, Any] | None:
    """Run `videodit plan` in a process of its own, which starts with all its memory free."""
    import torch

    command = [sys.executable, "-m", "videodit", "plan", *overrides]
    if on_gpu and torch.cuda.is_available():
        command.append(
            f"--gpu-memory={torch.cuda.get_device_properties(0).total_memory / _GIB:.1f}"
        )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    with suppress(OSError, subprocess.SubprocessError), TemporaryDirectory() as folder:
        command.append(f"--json={(file := Path(folder, 'plan.json'))}")
        subprocess.run(
            command, env=environment, capture_output=True, timeout=_PLAN_SECONDS, check=True
        )
        return json.loads(file.read_bytes())
    return None
