"""Generate from a run, an export or a pretrained model. The defaults are its validation's."""

import time
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import Any

from videodit.cli.arguments import add_lora, add_source, load_source, positive
from videodit.core.errors import UserError

EXAMPLES = """\
  videodit sample runs/my-run --prompt "A fox in the snow" --out fox.mp4
  videodit sample packed/ --prompts prompts.txt --out videos/ --solver unipc --cache cfg
  videodit sample i2v-a14b --image fox.png --prompt "It runs" --out fox.mp4 --offload \\
      --lora style_high_noise.safetensors:0.8 --lora style_low_noise.safetensors
"""


def shift(text: str) -> str | float:
    return text if text == "tokens" else float(text)


_SETTINGS: dict[str, dict[str, Any]] = {
    "seed": {"type": int},
    "frames": {"type": positive},
    "height": {"type": positive},
    "width": {"type": positive},
    "fps": {"type": float},
    "steps": {"type": positive},
    "solver": {"choices": ["euler", "unipc", "renoise"]},
    "shift": {"type": shift, "help": "or `tokens`"},
    "negative-prompt": {"metavar": "TEXT"},
    "guidance": {"type": float, "help": "1 is off"},
    "guidance-2": {"type": float, "help": "of the low-noise expert"},
    "audio-guidance": {"type": float},
    "guidance-rescale": {"type": float, "help": "from 0 to 1"},
    "cache": {"choices": ["none", "cfg", "sen"], "help": "skip some passes through the model"},
    "dense-first-steps": {"type": int, "metavar": "N", "help": "with unrounded NVFP4 inputs"},
    "dense-last-steps": {"type": int, "metavar": "N"},
    "paired": {"action": BooleanOptionalAction, "help": "round guidance's two passes as a pair"},
    "tiled-decoding": {"action": "store_true", "default": None, "help": "saves the VAE's memory"},
    "decoding": {"choices": ["auto", "fp32"], "help": "auto takes bf16 where it does no harm"},
    "control": {"metavar": "FILE", "help": "for vace"},
    "mask": {"metavar": "FILE", "help": "for vace: white is generated"},
}


def add_arguments(parser: ArgumentParser) -> None:
    add_source(parser)
    text = parser.add_mutually_exclusive_group()
    text.add_argument("--prompt", metavar="TEXT")
    text.add_argument("--prompts", type=Path, metavar="FILE", help="one on each line, or a table")
    parser.add_argument(
        "--out", type=Path, required=True, help="an .mp4, a .png for one frame, or a folder"
    )
    several: dict[str, Any] = {"action": "append", "default": [], "metavar": "FILE"}
    parser.add_argument(
        "--image", **several, help="the first frame, then the last; or a pair's source"
    )
    parser.add_argument("--reference", **several, help="for vace")
    add_lora(parser)
    for name, details in _SETTINGS.items():
        parser.add_argument(f"--{name}", **details)
    parser.add_argument(
        "--offload", action="store_true", help="hold one block at a time on the device"
    )
    parser.add_argument("--compile", action="store_true", help="pays from a few videos up")
    parser.add_argument("--attention", choices=["flash", "cudnn", "efficient", "flash3", "math"])
    parser.add_argument("--force", action="store_true", help="replace earlier samples")


def run(options: Namespace) -> None:
    from videodit.cluster.preemption import requeueing
    from videodit.core.console import console, counted, format_duration, print_rows
    from videodit.core.device import peak_memory
    from videodit.data.buckets import Grid
    from videodit.data.captions import with_trigger
    from videodit.files import outputs
    from videodit.files.inventory import SAMPLE_MARK, has_mark
    from videodit.inference.generation import check_suffix, label_of
    from videodit.inference.prompts import Prompt, read_prompts
    from videodit.models.parts import digest_once

    has_pictures = options.image or options.control or options.reference
    if options.prompts is None and options.prompt is None and not has_pictures:
        raise UserError("there is nothing to generate from: add --prompt TEXT or --prompts FILE")
    options.overrides += ["trainer.compile=true"] * options.compile
    options.overrides += [f"trainer.attention={options.attention}"] * bool(options.attention)
    model = load_source(options)
    data, grid = model.config.data, Grid.of(model.config.model.geometry())
    prompts = [Prompt(with_trigger(options.prompt or "", data.trigger))]
    if options.prompts:
        prompts = read_prompts(options.prompts, data.trigger)
    lengths = [each.size_on(grid).get("frames", options.frames or data.frames) for each in prompts]
    files = [options.out]
    if options.prompts or options.out.is_dir() or not options.out.suffix:
        if options.out.suffix in (".mp4", ".png") or options.out.is_file():
            raise UserError(
                f"--prompts writes a video for each line: give a folder in place of {options.out}"
            )
        files = [
            options.out / (label_of(n, prompt.text) + (".png" if lengths[n] == 1 else ".mp4"))
            for n, prompt in enumerate(prompts)
        ]
    given = {name.replace("-", "_") for name in _SETTINGS}
    settings = {
        key: value for key, value in vars(options).items() if key in given and value is not None
    }
    stamps, done = [], set()
    for number, (file, prompt) in enumerate(zip(files, prompts, strict=True)):
        check_suffix(file, lengths[number])
        inputs = [*options.image, *options.reference, options.control, options.mask, *prompt.images]
        pictures = [digest_once(Path(each)) for each in inputs if each and Path(each).is_file()]
        stamps.append(model.stamp(number, prompt, settings, pictures) if options.prompts else "")
        if options.prompts and not options.force and has_mark(file, stamps[-1], within=4096):
            done.add(number)
        else:
            outputs.check_file(file, SAMPLE_MARK, options.force)
    if done:
        console.print(f"Keeping {counted(len(done), 'video')} of this command in {options.out}.")
    if len(done) == len(files):
        return
    videos = model.sample_each(
        prompts, images=options.image, references=options.reference, skip=done, **settings
    )
    device = f"{model.compute.device_name}, {model.compute.dtype_name}"
    precision = model.describe(**settings)
    print_rows(
        "videodit",
        [("model", model.saved.describe()), ("device", device), ("precision", precision)],
    )
    started = time.monotonic()  # the weights have loaded by now
    left = [(files[n], stamps[n]) for n in range(len(files)) if n not in done]
    with requeueing(model.config.slurm.requeue):
        for (file, stamp), video in zip(left, videos, strict=True):
            with outputs.file(file, SAMPLE_MARK, options.force) as scratch:
                video.save(scratch, stamp)
            took, started = format_duration(time.monotonic() - started), time.monotonic()
            console.print(f"Wrote {file} in {took}")
    where = "the GPU" if model.compute.device.type == "cuda" else "the host"
    console.print(f"Peak memory: {peak_memory(model.compute.device) / 2**30:.1f} GiB of {where}")
