"""Write a run's model as another tool loads it, and check it by reading it back."""

from argparse import ArgumentParser, Namespace

from videodit.cli.arguments import add_lora, add_source, flags, load_source, positive
from videodit.core import signals

EXAMPLES = """\
  videodit export runs/my-run exported/
  videodit export runs/my-run packed/ --format nvfp4
  videodit export runs/my-run served/ --format modelopt
  videodit export runs/my-run served/ --format vllm-omni
  videodit export runs/my-run my-model.safetensors --format comfyui
  videodit export runs/dense packed/ --format nvfp4 precision=nvfp4_qat precision.layers=ffn
  videodit export runs/dense rounded/ --format nvfp4 --nearest
  videodit export s3://bucket/my-run/checkpoints/step-000500 adapter/ --format lora
"""


def add_arguments(parser: ArgumentParser) -> None:
    add_source(
        parser, then=("out", "OUT", "a new folder; for comfyui and lora, also NAME.safetensors")
    )
    formats = ["diffusers", "nvfp4", "modelopt", "vllm-omni", "comfyui", "packed", "lora"]
    parser.add_argument("--format", choices=formats, help="default: diffusers")
    parser.add_argument(
        "--dtype",
        choices=["fp32", "bf16"],
        help="of matrices that are not packed; default: bf16, and fp32 for nano or an fp32 run",
    )
    parser.add_argument(
        "--transformer-only", action="store_true", help="leave the encoders out of a pipeline"
    )
    parser.add_argument(
        "--calibration-passes", type=positive, metavar="N", help="for input scales; default: 16"
    )
    parser.add_argument(
        "--nearest", action="store_true", help="only round a dense model to FP4; default: calibrate"
    )
    add_lora(parser)
    parser.add_argument("--force", action="store_true", help="replace an export that is there")


def run(options: Namespace) -> None:
    given = flags(options, "format", "dtype", "transformer_only", "calibration_passes", "force")
    with signals.catching(signals.REQUEUEING):  # a calibration goes on from its saved parts
        from videodit.cluster.preemption import requeueing

        model = load_source(options)
        with requeueing(model.config.slurm.requeue):
            model.export(options.out, **given | flags(options, "nearest"))
