"""What `videodit quantize` will take: each phase's memory, work and time, and the disk.

The memory comes from a dry run on fake tensors, with one block at a time on the device. The plan
also decides which phases need to run that way.
"""

import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, nn

from videodit.assembly import assemble, meta_model
from videodit.config.specs import Config
from videodit.core.batch import Batch
from videodit.core.console import console, counted, print_table, warn
from videodit.core.device import Compute, host_memory
from videodit.core.errors import UserError
from videodit.core.pinned import Slabs
from videodit.core.seeding import Slot
from videodit.models.blocks.offload import frozen_linears
from videodit.models.blocks.wrap import BlockWrapper
from videodit.parallel import SingleDevice
from videodit.parallel.mesh import Mesh
from videodit.planning.dry_run import bytes_of, codec_peak, empty_weights, noise_clip
from videodit.planning.estimate import (
    GIB,
    USABLE_SHARE,
    encoder_bytes,
    with_allowances,
)
from videodit.planning.flops import SHARE_OF_PEAK, forward_flops, peak_tflops
from videodit.planning.memory_tracker import Bytes, MemoryTracker
from videodit.planning.report import in_gib, print_verdict
from videodit.ptq.calibrate import RECOMPUTED, activation_bytes
from videodit.ptq.report import ReportSize
from videodit.quant import Dense, NVFP4Tensor
from videodit.quant.calibration.blocks import floats_in
from videodit.quant.calibration.effort import EFFORTS, SCORED_SAMPLES, Effort
from videodit.quant.calibration.rounding import ROWS_AT_ONCE
from videodit.quant.calibration.sensitivity import sketch_rows
from videodit.quant.calibration.tuning import RoundedLinear
from videodit.quant.conversions import for_calibration
from videodit.quant.kernels import select_kernel
from videodit.quant.nvfp4 import BLOCK
from videodit.quant.pairing import paired, rounds_activations
from videodit.quant.recipe import LinearRecipe

_COPY_RATE = 25e9
"""The bytes a second at which offloaded weights reach a GPU, which is PCIe 4's."""
_FP32_SHARE = 1 / 16
"""An H100's fp32 peak over its bf16 one. Rounding's own matrix products are in fp32."""
_CPU_SHARE = 0.5
"""How much of the host a model may fill when it computes there, beside other programs."""
_CALIBRATING = ("folding", "rounding", "tuning")
_SMALLER = "fewer data.frames, or a smaller data.height and data.width"


@dataclass(frozen=True)
class Machine:
    """What a plan is for. Whatever is None is not known, and limits nothing."""

    name: str | None = None
    flops: float | None = None
    """The peak of one device, in a second."""
    gpu_bytes: int | None = None
    host_bytes: int | None = None
    on_gpu: bool = True
    ranks: int = 1
    ranks_per_node: int = 1

    @classmethod
    def here(cls, compute: Compute, ranks: int, ranks_per_node: int) -> "Machine":
        name, gpu_bytes = compute.device_name, None
        if on_gpu := compute.device.type == "cuda":
            gpu_bytes = torch.cuda.get_device_properties(compute.device).total_memory
        flops = 1e12 * peak if (peak := peak_tflops(name)) else _timed_flops(compute)
        return cls(name, flops, gpu_bytes, host_memory(), on_gpu, ranks, ranks_per_node)


class Phase(NamedTuple):
    """One phase's peak tensors on a device and on a node's host, and its work."""

    device: int
    host: int
    passes: int = 0
    seconds: float | None = None


@dataclass(frozen=True)
class Plan:
    """What one `videodit quantize` needs of a machine."""

    title: str
    machine: Machine
    phases: dict[str, Phase]
    disk_bytes: int
    """The saved parts and the packed transformers, at the moment when both are there."""
    offloads_sampling: bool
    offloads_calibration: bool
    has_pairs: bool
    """Whether calibration runs guidance's two passes as one batch."""
    could_pair: bool
    process_bytes: int
    """What each rank takes of the host before it has any tensor."""

    @classmethod
    def of(
        cls,
        config: Config,
        recipe: LinearRecipe,
        effort: Effort,
        rank: int,
        report: ReportSize,
        machine: Machine,
        offload: bool = False,
    ) -> "Plan":
        """Plan to offload only what would not fit otherwise, or with `offload` every phase.

        Calibration takes one pass at a time if that fits the GPU and a pair does not.
        """
        family, shape, sampler = config.model, config.data.shape, config.validation
        dtype, experts = config.precision.compute_dtype, len(family.experts())
        compute = Compute.resolve("cpu", "bf16" if machine.on_gpu and dtype == "auto" else dtype)
        batch = 2 if (could_pair := sampler.is_guided and sampler.paired) else 1

        def dry_run(batch: int) -> _DryRun:
            sizes = (recipe, effort, rank, compute, batch)
            if (key := repr((family, config.task, shape, sizes))) not in _dry_runs:
                _dry_runs[key] = _dry_run(config, *sizes)
            return _dry_runs[key]

        found = dry_run(batch)
        if could_pair and machine.gpu_bytes and found.for_calibration > machine.gpu_bytes:
            single = dry_run(1)
            if single.for_calibration <= machine.gpu_bytes:
                peaks = single.peaks | {"report": found.peaks["report"]}
                found, batch = replace(single, peaks=peaks), 1
        in_memory, in_fp32 = found.weights * compute.dtype.itemsize, 4 * found.weights

        memory = machine.gpu_bytes if machine.on_gpu else machine.host_bytes

        def fits(size: int) -> bool:
            if machine.on_gpu:
                return with_allowances(size) <= USABLE_SHARE * (memory or 0)
            return size <= _CPU_SHARE * (memory or 0)

        # A model that stays on the device recomputes its activations only if they are large.
        kept = activation_bytes(config)
        kept = kept * batch * compute.dtype.itemsize // 4 if 4 * kept <= (memory or 0) else 0
        calibrating = {name: found.peaks[name] for name in _CALIBRATING}
        busiest = max(peak.device for peak in calibrating.values())
        offloads_calibration = offload or not fits(busiest + in_fp32 + kept)
        sharing = 1 if machine.on_gpu else machine.ranks_per_node
        offloads_sampling = offload or not fits(
            sharing * (found.peaks["report"].device + in_memory)
        )

        samples = effort.samples + SCORED_SAMPLES
        steps = min(sampler.steps, effort.sampling_steps)
        recorded = samples * steps * (3 if sampler.is_guided else 2) * found.latent_bytes
        served = Bytes(0, found.pinned * machine.on_gpu) if offloads_sampling else Bytes(in_memory)
        resident = Bytes(0 if offloads_calibration else in_fp32 + kept, recorded)

        def on_each(peak: Bytes) -> Bytes:
            return Bytes(peak.device * sharing, peak.host * machine.ranks_per_node)

        encoders = encoder_bytes(config, compute)
        peaks = {"encoding": on_each(sum(encoders.values(), Bytes()))}
        peaks["sampling"] = on_each(found.peaks["sampling"] + served) + Bytes(0, recorded)
        peaks |= {name: peak + resident for name, peak in calibrating.items()}
        peaks["scoring"] = found.peaks["report"] + resident
        if report.passes:
            peaks["report"] = on_each(found.peaks["report"] + served)
            decoders = sum((encoders.get(name, Bytes()) for name in ("codec", "sound")), Bytes())
            pixels = 3 * shape.frames * shape.height * shape.width
            decoding = codec_peak(family, shape, True, sampler.tiled_decoding)
            peaks["decoding"] = decoders + Bytes(decoding, report.videos * pixels)

        passes = effort.forward_passes(sampler.is_guided, sampler.steps, experts)
        fitting = effort.forward_passes(batch == 2, sampler.steps, experts)
        passes |= {name: fitting[name] for name in ("rounding", "tuning")}
        passes["report"] = report.passes
        phases = {}
        for name, peak in peaks.items():
            count, seconds = passes.get(name, 0), None
            if count and machine.flops:
                videos = {"sampling": samples, "report": report.videos}.get(name)
                is_copied = machine.on_gpu and (
                    offloads_sampling if videos else offloads_calibration
                )
                copied = in_memory if videos else in_fp32 / batch
                if name in ("tuning", "scoring"):
                    copied = found.packed_bytes / batch
                rate = machine.flops * SHARE_OF_PEAK
                seconds = count * (found.flops / rate + is_copied * copied / experts / _COPY_RATE)
                if videos:  # each rank samples one at a time
                    seconds *= math.ceil(videos / machine.ranks) / videos
                if name == "rounding":
                    seconds += found.rounding_flops / (
                        rate * (_FP32_SHARE if machine.on_gpu else 1)
                    )
            phases[name] = Phase(peak.device, peak.host, count, seconds)
        # A file is spooled before it is written, so the export is there twice.
        disk = recorded + found.packed_bytes + 2 * (found.packed_bytes + found.other_bytes)
        disk += 6 * found.branch_bytes  # as chosen, as tuned with Adam's state, and as exported
        title = f"Plan for quantizing {config.model.origin()} at {shape}"
        choices = offloads_sampling, offloads_calibration, batch == 2, could_pair
        return cls(title, machine, phases, disk, *choices, psutil.Process().memory_info().rss)

    def gpu_bytes(self, phase: str) -> int:
        return with_allowances(self.phases[phase].device) if self.machine.on_gpu else 0

    def host_bytes(self, phase: str) -> int:
        own, machine = self.phases[phase], self.machine
        computing = 0 if machine.on_gpu else own.device
        return own.host + computing + machine.ranks_per_node * self.process_bytes

    def print(self) -> None:
        machine, phases = self.machine, self.phases
        needs = {name: (self.gpu_bytes(name), self.host_bytes(name)) for name in phases}
        needs["in all"] = max(n for n, _ in needs.values()), max(n for _, n in needs.values())
        work = [(own.passes, own.seconds) for own in phases.values()]
        work.append((sum(n for n, _ in work), sum(seconds or 0 for _, seconds in work)))
        table = [["", "GPU", "host", "passes", "hours"]]
        for (name, sizes), (count, seconds) in zip(needs.items(), work, strict=True):
            hours = f"{seconds / 3600:,.2f}" if seconds else "-"
            table.append([name, *map(in_gib, sizes), f"{count:,}" if count else "-", hours])
        header, *rows = ([row[0], *row[1 if machine.on_gpu else 2 :]] for row in table)
        print_table(self.title, header, rows)
        offloaded = ["sampling", "the report"] * self.offloads_sampling
        offloaded += ["calibration"] * self.offloads_calibration
        held = f" One block at a time is on the device for: {', '.join(offloaded)}."
        console.print(f"It takes {in_gib(self.disk_bytes)} of disk.{held if offloaded else ''}")
        if self.could_pair and not self.has_pairs:
            warn(
                "a pair of guidance's passes would not fit the GPU in tuning, so calibration takes "
                f"one at a time, and wins back less. For pairs, calibrate on {_SMALLER}"
            )
        if machine.name is None:
            console.print("Add --gpu NAME for the hours.")
        else:
            basis = "its peak" if peak_tflops(machine.name) else "a timed matrix product's speed"
            console.print(
                f"The hours are arithmetic for {counted(machine.ranks, 'device')} like "
                f"{machine.name}, at {SHARE_OF_PEAK:.1%} of {basis}, without loading or the cost "
                "of emulating a format."
            )

    def check(self, free_disk_bytes: int, folder: object) -> None:
        """Raise UserError, with the fix, if it does not fit the GPU, the host or the disk."""
        machine = self.machine
        on_gpu, on_host = (max(self.phases, key=f) for f in (self.gpu_bytes, self.host_bytes))
        if machine.gpu_bytes and (need := self.gpu_bytes(on_gpu)) > machine.gpu_bytes:
            lack = f"{on_gpu} would need {in_gib(need)} of the GPU's {in_gib(machine.gpu_bytes)}"
            fix = _fix_for_gpu(on_gpu)
        elif machine.host_bytes and (need := self.host_bytes(on_host)) > machine.host_bytes:
            lack = f"{on_host} would need {in_gib(need)} of the host's {in_gib(machine.host_bytes)}"
            fix = f"use --effort quick, {_SMALLER}"
            if on_host in ("encoding", "sampling", "report"):
                is_shared = machine.ranks_per_node > 1
                fix = "use fewer --devices" if is_shared else "use a machine with more"
        elif self.disk_bytes > free_disk_bytes:
            lack = f"it would need {in_gib(self.disk_bytes)} of disk in {folder}"
            lack, fix = (
                f"{lack}, which has {in_gib(free_disk_bytes)}",
                "make room, or write elsewhere",
            )
        else:
            return
        raise UserError(f"{lack}: {fix}. `videodit quantize --ignore-plan` tries all the same")


def plan_quantizing(
    config: Config, effort: str, gpu_gib: float | None, gpu: str | None, host_gib: float | None
) -> dict[str, Any]:
    """Print the plan of `videodit quantize` with its defaults, and return it for `--json`."""
    config, trainer = config.with_sound(True), config.trainer
    peak, ranks = peak_tflops(gpu or ""), trainer.devices * trainer.num_nodes
    size = round(gpu_gib * GIB) if gpu_gib else None
    machine = Machine(
        gpu if peak else None, peak and 1e12 * peak, size, None, True, ranks, trainer.devices
    )
    recipe = for_calibration(config.precision, "nvfp4")
    plan = Plan.of(config, recipe, EFFORTS[effort], 0, ReportSize.of(config, recipe), machine)
    plan.print()
    busiest = max(plan.phases, key=plan.gpu_bytes)
    summary: dict[str, Any] = {"gpu_bytes": plan.gpu_bytes(busiest)}
    summary |= asdict(plan) | {"phases": {name: own._asdict() for name, own in plan.phases.items()}}
    summary["node_bytes"] = max(map(plan.host_bytes, plan.phases))
    if gpu_gib is not None:
        summary["fits"] = print_verdict(summary["gpu_bytes"], gpu_gib)
        if not summary["fits"]:
            console.print(f"To make it fit, {_fix_for_gpu(busiest)}.")
    if host_gib is not None:
        fits = print_verdict(summary["node_bytes"], host_gib, "host")
        summary["fits"] = summary.get("fits", True) and fits
    return summary


def _fix_for_gpu(phase: str) -> str:
    fixes = {"encoding": "data.offload_text_encoder", "decoding": "validation.tiled_decoding"}
    return f"add {fixes[phase]}=true" if phase in fixes else f"calibrate on {_SMALLER}"


@cache
def _timed_flops(compute: Compute) -> float:
    """Return the best speed of a few matrix products, for a device whose peak is not known."""
    side, seconds = 2048 if compute.device.type == "cuda" else 256, []
    matrix = torch.ones(side, side, dtype=compute.dtype, device=compute.device)
    for _ in range(3):
        started = time.perf_counter()
        torch.mm(matrix, matrix)
        compute.synchronize()
        seconds.append(time.perf_counter() - started)
    return 2 * side**3 / min(seconds)


@dataclass(frozen=True)
class _DryRun:
    """What a model takes with one block at a time on the device. Sizes are of all its experts."""

    peaks: dict[str, Bytes]
    weights: int
    """The number of weights in the blocks' linears."""
    pinned: int
    """Their bytes in the slabs of pinned memory."""
    packed_bytes: int
    other_bytes: int
    """What a file takes for the parameters that are not packed."""
    latent_bytes: int
    flops: int
    """Those of one forward pass."""
    rounding_flops: int
    branch_bytes: int
    """The low-rank branches in fp32."""

    @property
    def for_calibration(self) -> int:
        """What calibration needs of a GPU, allowances included."""
        return with_allowances(max(self.peaks[name].device for name in _CALIBRATING))


_dry_runs: dict[str, _DryRun] = {}
"""What this process has found so far. Even a tiny model's dry run takes a second."""


def _dry_run(
    config: Config, recipe: LinearRecipe, effort: Effort, rank: int, compute: Compute, batch: int
) -> _DryRun:
    """Run the first expert on fake tensors. Rounding is counted from its matrices' shapes."""
    family, shape = config.model, config.data.shape
    expert, experts = next(iter(family.experts())), len(family.experts())
    exact, effort = replace(compute, dtype=torch.float32), effort.shared_by(experts)
    for choice in ("auto", "emulated"):  # they test themselves, which takes real tensors
        select_kernel(compute.device, choice)
    kernels = (key for key in type(recipe).model_fields if key.endswith("kernel"))
    recipe = recipe.model_copy(update=dict.fromkeys(kernels, "auto"))
    gemms = meta_model(family, recipe, expert)[1].gemms

    with MemoryTracker.faking(pins=True) as tracker:
        denoiser = assemble(
            family,
            Dense(),
            SingleDevice(),
            exact,
            Mesh(),
            experts={expert: None},
            weights=partial(empty_weights, family),
            block_wrapper=BlockWrapper(RECOMPUTED, offload="blocks"),
        )
        model = denoiser.get_submodule(expert)
        blocks, parameters = family.blocks(model), sum(p.numel() for p in model.parameters())
        linears = [list(frozen_linears(block)) for block in blocks]
        sizes = [layer.weight.numel() for own in linears for layer in own]
        slabs, before = Slabs(compute.device), tracker.now.host
        for layer in (layer for own in linears for layer in own):
            slabs.empty_like(layer.weight.to(compute.dtype))
        pinned = tracker.now.host - before
        del slabs
        tracker.move_to_host(layer.weight for own in linears for layer in own)
        at_rest = tracker.now.device * experts
        others = at_rest - tracker.now.device  # the other expert's weights outside its blocks
        clip = noise_clip(config, compute, shape)

        def forward(on: Compute, size: int) -> Tensor:
            latents, conditions = (
                {name: torch.cat([x] * size) for name, x in own.items()}
                for own in (clip.latents, clip.conditions)
            )
            denoiser.compute = on
            tracker.take_peak()
            return denoiser(expert, latents, torch.ones(size), conditions)["video"]

        forward(compute, 1)
        peaks, outputs = {"sampling": Bytes(tracker.take_peak().device + others)}, []
        blocks[-1].register_forward_hook(lambda *call: outputs.append(bytes_of(floats_in(call[2]))))
        forward(exact, batch)
        widest = max(linears, key=lambda own: bytes_of(layer.weight for layer in own))
        block_bytes, call_bytes = bytes_of(layer.weight for layer in widest), outputs[0]
        # Beside a pass of the block: its arguments, and its output before and after a fold.
        folding = tracker.take_peak().device + others + block_bytes + 3 * call_bytes

        layers: dict[str, Any] = {name: model.get_submodule(name) for name in gemms}
        rounded = {name: layer.weight.numel() for name, layer in layers.items()}
        packed = math.ceil(sum(n * gemms[name].bytes_per_weight for name, n in rounded.items()))
        for name, layer in layers.items():
            weight = _packed_like(layer.weight)
            RoundedLinear.take_over(layer, gemms[name], weight, keeps=False)
            tracker.move_to_host(vars(weight).values(), pinned=False)
        for parameter in (p for block in blocks for p in block.parameters() if p.ndim == 1):
            parameter.requires_grad_()
        with paired(model) if batch == 2 and rounds_activations(model) else nullcontext():
            velocity, stream_bytes = forward(compute, batch), outputs[-1]
            peaks["report"] = Bytes(tracker.take_peak().device + others)
            velocity.square().sum().backward()
        branch = 4 * rank * sum(x.in_features + x.out_features for x in layers.values())
        # A branch is tuned with its gradient and Adam's two moments, and its best state is kept.
        tuned = Bytes((3 + experts) * branch, packed * (experts - 1) + branch)
        peaks["tuning"] = tracker.take_peak() + Bytes(others) + tuned
        one_clip = Batch.collate([Slot(0, 0, 0)], [clip])
        latent_bytes = bytes_of(clip.latents.values())

    passes = effort.passes_of(stream_bytes)
    rows = min(effort.rows, passes * batch * family.geometry().tokens(shape))
    host = passes * stream_bytes + 4 * rows * sum(x.in_features for x in widest) + experts * packed
    if effort.probes or rank:
        widths = sum(layer.out_features for layer in layers.values())
        host += 2 * sketch_rows(widths) * widths
    probes = 4 * (stream_bytes + call_bytes)  # the arguments and outputs that check the folds
    peaks["folding"] = Bytes(folding + experts * branch, host + probes)
    held = at_rest + experts * branch + block_bytes + call_bytes
    peaks["rounding"] = Bytes(held + _rounding_bytes(widest), host)
    shapes = ((layer.in_features, layer.out_features) for layer in layers.values())
    # A layer's Hessian and its refit each take products with its rows, and then come the solves.
    rounding_flops = sum(2 * k * (rows * (k + 3 * n) + k * (k + 3 * n)) for k, n in shapes)
    return _DryRun(
        peaks=peaks,
        weights=experts * sum(sizes),
        pinned=experts * pinned,
        packed_bytes=experts * packed,
        other_bytes=experts * 2 * (parameters - sum(rounded.values())),
        latent_bytes=latent_bytes,
        flops=forward_flops(family, one_clip)[0],
        rounding_flops=experts * rounding_flops,
        branch_bytes=experts * branch,
    )


def _rounding_bytes(layers: Sequence[nn.Linear]) -> int:
    """Return what `round_layers` holds: copies of the Hessian, the weight and some input rows."""
    shapes = ((layer.in_features, layer.out_features) for layer in layers)
    return max(4 * (4 * k**2 + 10 * k * n + ROWS_AT_ONCE * (5 * k + 3 * n)) for k, n in shapes)


def _packed_like(weight: Tensor) -> NVFP4Tensor:
    rows, columns = weight.shape
    codes = torch.empty(rows, columns // 2, dtype=torch.uint8)
    scales = torch.empty(rows, columns // BLOCK, dtype=torch.float8_e4m3fn)
    return NVFP4Tensor(codes, scales, torch.empty(()))
