"""The memory of `videodit quantize` with one block at a time on the GPU, found on fake tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from videodit.assembly import assemble, meta_model
from videodit.config.specs import Config
from videodit.core.console import console, print_table
from videodit.core.device import Compute
from videodit.core.shapes import ClipShape
from videodit.models.blocks.offload import frozen_linears
from videodit.models.blocks.wrap import BlockWrapper
from videodit.parallel import SingleDevice
from videodit.parallel.mesh import Mesh
from videodit.planning.dry_run import bytes_of, codec_peak, empty_weights, noise_clip
from videodit.planning.estimate import with_allowances
from videodit.planning.memory_tracker import Bytes, MemoryTracker
from videodit.planning.report import in_gib, print_verdict
from videodit.ptq.calibrate import RECOMPUTED
from videodit.ptq.own_samples import Pass, example_of
from videodit.quant import NVFP4QAT, Dense, NVFP4Tensor
from videodit.quant.calibration.blocks import floats_in
from videodit.quant.calibration.effort import EFFORTS, Effort
from videodit.quant.calibration.rounding import ROWS_AT_ONCE
from videodit.quant.calibration.sensitivity import sketch_rows
from videodit.quant.calibration.tuning import RoundedLinear, relative_error
from videodit.quant.kernels import select_kernel
from videodit.quant.nvfp4 import BLOCK
from videodit.quant.recipe import LinearRecipe


def plan_quantizing(config: Config, effort: str, gpu_gib: float | None) -> dict[str, Any]:
    """Print the peak memory of each phase of `videodit quantize`, and return it for `--json`."""
    config = config.with_sound(True)
    phases = _peaks(config, EFFORTS[effort])
    needed = {name: with_allowances(peak.device) for name, peak in phases.items()}
    rows = [[name, in_gib(needed[name]), in_gib(peak.host)] for name, peak in phases.items()]
    title = f"Peak memory of quantizing {config.model.origin()} at {config.data.shape}, {effort}"
    print_table(title, ["", "GPU needed", "tensors on the host"], rows)
    summary: dict[str, Any] = {"gpu_bytes": max(needed.values())}
    summary["phases"] = {name: vars(peak) for name, peak in phases.items()}
    if gpu_gib is not None:
        summary["fits"] = print_verdict(summary["gpu_bytes"], gpu_gib)
        if not summary["fits"]:
            fix = "calibrate on fewer data.frames, or on a smaller picture"
            if max(needed, key=needed.__getitem__) == "decoding":
                fix = "add validation.tiled_decoding=true"
            console.print(f"To make it fit, {fix}.")
    return summary


def _peaks(config: Config, effort: Effort) -> dict[str, Bytes]:
    """Return the peak of each phase. The rounding is counted from its matrices' shapes."""
    family, shape, dtype = config.model, config.data.shape, config.precision.compute_dtype
    compute = Compute.resolve("cpu", "bf16" if dtype == "auto" else dtype)
    select_kernel(compute.device, "emulated")  # it tests itself, which takes real tensors
    encoders = family.encoder_bytes(compute.dtype)
    with MemoryTracker.faking(pins=True) as tracker:
        phases, at_rest = _dry_run(config, compute, shape, effort, tracker)
    decoder = encoders.get("codec", 0) + encoders.get("sound", 0)
    decoder += codec_peak(family, shape, True, config.validation.tiled_decoding)
    decoding = Bytes(at_rest + decoder, phases["sampling"].host)
    return {"encoding": Bytes(sum(encoders.values()))} | phases | {"decoding": decoding}


def _dry_run(
    config: Config, compute: Compute, shape: ClipShape, effort: Effort, tracker: MemoryTracker
) -> tuple[dict[str, Bytes], int]:
    """Return the peaks of the phases that run the model, and what stays on the device."""
    family, exact = config.model, replace(compute, dtype=torch.float32)
    experts = list(family.experts())

    denoiser = assemble(
        family,
        Dense(),
        SingleDevice(),
        exact,
        Mesh(),
        experts={experts[0]: None},
        weights=partial(empty_weights, family),
        block_wrapper=BlockWrapper(RECOMPUTED, offload="blocks"),
    )
    model = denoiser.get_submodule(experts[0])
    blocks = family.blocks(model)
    tracker.move_to_host(layer.weight for block in blocks for layer in frozen_linears(block))
    at_rest, dense = tracker.now.device * len(experts), tracker.now.host
    others = at_rest - tracker.now.device  # the other expert's weights outside its blocks

    clip, outputs = noise_clip(config, compute, shape), []
    call = Pass(clip.latents, torch.ones(1), clip.conditions, clip.latents)

    def peak_of(work: Callable[[], Any]) -> Bytes:
        tracker.take_peak()
        work()
        return tracker.take_peak() + Bytes(others, -dense)

    def forward(on: Compute) -> None:
        denoiser.compute = on
        with torch.no_grad():
            example_of(denoiser, experts[0], call).run()

    with blocks[-1].register_forward_hook(
        lambda *args: outputs.append(bytes_of(floats_in(args[2])))
    ):
        sampling, in_fp32 = peak_of(lambda: forward(compute)), peak_of(lambda: forward(exact))

    recipe = config.precision if isinstance(config.precision, LinearRecipe) else NVFP4QAT()
    gemms = meta_model(family, recipe, experts[0])[1].gemms
    layers: dict[str, Any] = {name: model.get_submodule(name) for name in gemms}
    widest = max(blocks, key=lambda block: bytes_of(block.parameters()))
    own = [layer for layer in widest.modules() if isinstance(layer, nn.Linear)]
    block_bytes, (stream_bytes, call_bytes) = bytes_of([layer.weight for layer in own]), outputs
    passes = effort.passes_of(stream_bytes)
    rows = min(effort.rows, passes * family.geometry().tokens(shape))
    packed = len(experts) * math.ceil(sum(x.weight.numel() for x in layers.values()) * 9 / 16)
    host = passes * stream_bytes + 4 * rows * sum(x.in_features for x in own) + packed
    if effort.probes:
        widths = sum(layer.out_features for layer in layers.values())
        host += 2 * sketch_rows(widths) * widths
    probes = 4 * (stream_bytes + call_bytes)  # the arguments and outputs that check the folds
    # Beside a pass of the block: its arguments, and its output before and after a fold.
    folding = in_fp32.device + block_bytes + 3 * call_bytes
    rounding = at_rest + block_bytes + call_bytes + max(map(_rounding_bytes, own))

    for name, layer in layers.items():
        RoundedLinear.take_over(layer, gemms[name], _packed_like(layer.weight), keeps=False)
        tracker.move_to_host(layer.parts.values(), pinned=False)
    for block in blocks:
        block.requires_grad_(False)
        for parameter in (p for p in block.parameters() if p.ndim == 1):
            parameter.requires_grad_()
    denoiser.compute, dense = compute, 0
    tuning = peak_of(lambda: relative_error(example_of(denoiser, experts[0], call)).backward())
    phases = {
        "sampling": Bytes(sampling.device, len(experts) * _dense_bytes(blocks, compute)),
        "folding": Bytes(folding, host + probes),
        "rounding": Bytes(rounding, host),
        "tuning": tuning + Bytes(0, packed - packed // len(experts)),
    }
    return phases, at_rest


def _dense_bytes(blocks: Sequence[nn.Module], compute: Compute) -> int:
    linears = (x for block in blocks for x in block.modules() if isinstance(x, nn.Linear))
    return sum(x.in_features * x.out_features for x in linears) * compute.dtype.itemsize


def _rounding_bytes(layer: nn.Linear) -> int:
    """Return what `round_layers` holds: copies of the Hessian, the weight and some input rows."""
    inputs, outputs = layer.in_features, layer.out_features
    return 4 * (4 * inputs**2 + 10 * inputs * outputs + ROWS_AT_ONCE * (5 * inputs + 3 * outputs))


def _packed_like(weight: Tensor) -> NVFP4Tensor:
    rows, columns = weight.shape
    codes = torch.empty(rows, columns // 2, dtype=torch.uint8)
    scales = torch.empty(rows, columns // BLOCK, dtype=torch.float8_e4m3fn)
    return NVFP4Tensor(codes, scales, torch.empty(()))
