"""`videodit plan`: an estimate, its verdict, and the overrides that would make the run fit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from videodit.config.compose import compose
from videodit.config.overrides import key_of
from videodit.config.specs import Config
from videodit.core.console import console, counted, print_rows, print_table, with_progress
from videodit.core.errors import UserError
from videodit.planning.dry_run import codec_cost
from videodit.planning.estimate import GIB, Estimate, Workload, estimate
from videodit.planning.flops import SHARE_OF_PEAK, peak_tflops

_WORTHWHILE = 0.01
"""The least share of a phase's memory that a suggestion must save."""
_FP32_SHARE = 0.5
"""A card's TF32 peak over its bf16 one. The VAE's convolutions are counted at that."""
_LABELS = {name: f"validation: {name}" for name in ("sampling", "decoding", "scoring")}


def plan(
    config: Config,
    workload: Workload,
    overrides: Sequence[str],
    gpu_gib: float | None,
    gpu: str | None,
    host_gib: float | None = None,
) -> dict[str, Any]:
    """Print what a run needs and whether it fits, and return the same for `--json`.

    `config` is what `overrides` compose to. With the name of a `gpu` it also estimates the time.
    """
    found = estimate(config, workload, None if gpu_gib is None else round(gpu_gib * GIB))
    facts, seconds, hours = list(_facts(config, workload, found)), None, None
    if config.trainer.activation_checkpointing == "auto" and gpu_gib is None:
        facts.append(("", "that is the least that auto keeps: add --gpu to see what it takes"))
    if gpu and (peak := peak_tflops(gpu)):
        seconds, hours = _times(config, workload, found, peak * 1e12 * SHARE_OF_PEAK)
        parts = ", ".join(f"{name} {own:,.2g}" for name, own in hours.items() if own)
        total = f"{seconds:,.3g} s a step, and {sum(hours.values()):,.3g} h a run"
        facts += [
            ("time", f"an estimate for {gpu}: {total}"),
            ("", f"hours of {parts}"),
            ("", f"at {SHARE_OF_PEAK:.1%} of its peak, without loading or communication"),
        ]
    print_rows("Plan", facts)
    _print_memory(found)
    summary = _summary(found) | {
        "bucket": asdict(workload.shape),
        "estimated_step_seconds": seconds,
        "estimated_hours": hours,
    }
    if gpu_gib is None and host_gib is None:
        return summary
    room = _Room(*(math.inf if gib is None else gib * GIB for gib in (gpu_gib, host_gib)))
    if gpu_gib is not None:
        print_verdict(found.gpu_bytes(), gpu_gib)
    if host_gib is not None:
        print_verdict(found.node_bytes(), host_gib, "host")
    elif found.on_gpu:
        needs = in_gib(found.node_bytes())
        console.print(f"It needs {needs} of the host: --host-memory GIB checks that too.")
    summary["fits"] = not room.excess(found)
    if not summary["fits"]:
        advice = _advise(overrides, config, workload, found, room)
        fits = not room.excess(advice.estimate)
        _print_advice(config, advice, fits)
        changes = {"overrides": advice.overrides, "encode_first": advice.encode_first}
        summary["advice"] = changes | {"fits": fits} | _summary(advice.estimate)
    return summary


def _times(
    config: Config, workload: Workload, found: Estimate, rate: float
) -> tuple[float, dict[str, float]]:
    """Return the seconds of a step, and the hours of each kind of work, at `rate` FLOPs a GPU."""
    ranks, settings = config.trainer.devices * config.trainer.num_nodes, config.validation
    step, steps = (found.step_flops + found.recomputed_flops) / ranks, config.trainer.max_steps
    flops, shape = {"training": step * steps}, workload.shape
    if workload.encodes:
        each_rank = workload.kept or steps * config.global_batch_size / config.mesh_shape.data
        flops["encoding"] = each_rank * codec_cost(config.model, shape, False, False)[1]
        flops["encoding"] /= _FP32_SHARE
    if settings.every:
        forward = found.forward_flops * config.mesh_shape.data / ranks
        decoding = codec_cost(config.model, shape, True, settings.tiled_decoding)[1] / _FP32_SHARE
        once = config.preview_passes(workload.previews) * forward
        once += math.ceil(workload.previews / config.mesh_shape.data) * decoding
        flops["previews"] = len(config.preview_steps(workload.previews)) * once
        passes = math.ceil(settings.loss_clips / config.mesh_shape.data) * len(settings.timesteps)
        flops["validation's loss"] = (math.ceil(steps / settings.every) + 1) * passes * forward
    return step / rate, {name: own / rate / 3600 for name, own in flops.items()}


def print_verdict(needed_bytes: int, gib: float, what: str = "GPU") -> bool:
    """Print whether this much fits the GPU or the host, and return that."""
    fits = needed_bytes <= gib * GIB
    verdict = "fits" if fits else "does not fit"
    console.print(f"It {verdict} a {what} of {gib:g} GiB.", style="bold")
    return fits


def in_gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.0f} MiB"


def _summary(found: Estimate) -> dict[str, Any]:
    gpu = found.gpu_bytes() if found.on_gpu else None
    return asdict(found) | {"gpu_bytes": gpu, "node_bytes": found.node_bytes()}


def _facts(config: Config, workload: Workload, found: Estimate) -> Iterator[tuple[str, str]]:
    yield "model", config.model.origin()
    for name, sizes in found.roles.items():
        counts = f"{sizes.parameters:,} parameters, of which {sizes.trained:,} train"
        yield name, f"{counts}; {counted(sizes.quantized_layers, 'quantized layer')}"
    devices = counted(
        config.trainer.devices * config.trainer.num_nodes, "GPU" if found.on_gpu else "CPU rank"
    )
    yield (
        "devices",
        f"{devices} in {found.compute_dtype}; {config.strategy.describe(config.mesh_shape)}",
    )
    yield "bucket", f"{workload.shape}, the largest: {counted(found.tokens, 'token')}"
    data = "encoded already"
    if workload.encodes:
        data = "encoded at the start" if workload.kept else "encoded at each step"
    if config.data.train is None and not config.data.synthetic:
        data += ", as the demo's is: add data.train to plan for your own"
    yield "data", data
    batch = counted(config.global_batch_size, "sample")
    yield "step", f"{found.step_flops / 1e12:,.4g} TFLOP for {batch}, without recomputation"
    yield "checkpoint", in_gib(found.checkpoint_bytes)
    yield "blocks", f"activation checkpointing: {found.checkpointing}"


def _print_memory(found: Estimate) -> None:
    header = ["", "tensors on a GPU", "GPU needed", "host, for each node"]
    rows = [
        [
            _LABELS.get(name, name),
            in_gib(own.device),
            in_gib(found.gpu_bytes(name)),
            in_gib(found.node_bytes(name)),
        ]
        for name, own in found.phases.items()
    ]
    rows.insert(0, ["weights and optimizer", in_gib(found.at_rest.device), "", ""])
    rows.append(["the run", "", in_gib(found.gpu_bytes()), in_gib(found.node_bytes())])
    if not found.on_gpu:
        header = ["", "tensors of a rank", "for each node"]
        rows = [[name, tensors, host] for name, tensors, _, host in rows]
    print_table("Peak memory", header, rows)


@dataclass(frozen=True)
class _Advice:
    """The overrides that `videodit plan` suggests for a run that does not fit."""

    overrides: list[str]
    encode_first: bool
    """Whether it counts on data from `videodit encode`, which leaves no encoder on the GPU."""
    estimate: Estimate
    """The estimate once the advice is followed. It may still not fit."""


@dataclass(frozen=True)
class _Room:
    """The bytes of each GPU and of each node's host. What is not known is infinite."""

    gpu: float
    host: float

    def excess(self, found: Estimate) -> dict[str, float]:
        """Return the share by which each phase exceeds the GPU, and the run the `host`."""
        shares = {name: found.gpu_bytes(name) / self.gpu for name in found.phases}
        shares["host"] = found.node_bytes() / self.host
        return {name: share - 1 for name, share in shares.items() if share > 1}


def _advise(
    overrides: Sequence[str], config: Config, workload: Workload, found: Estimate, room: _Room
) -> _Advice:
    """Try each suggestion in turn until the run fits, and keep those that help."""
    advice, suggestions = _Advice([], False, found), list(_suggestions(config))
    has_sound = bool(config.model.geometry().latents.sound)
    for phase, suggestion in with_progress(suggestions, len(suggestions), "Trying overrides"):
        over = room.excess(advice.estimate)
        on_gpu = over.keys() - {"host"}
        if not (phase in over or (phase is None and on_gpu)):
            continue
        added, data = _with(advice.overrides, suggestion), workload
        if not suggestion or advice.encode_first:
            data = replace(workload, encodes=False, encodes_apart=workload.encodes)
        try:
            changed = compose(_with(overrides, added)).with_sound(has_sound)
        except UserError:  # it does not suit this model or these settings
            continue
        changed = changed.with_teacher_samples(config.teacher_samples)
        if changed == config and data.encodes_apart == advice.encode_first:
            continue
        shape = replace(data.shape, frames=min(data.shape.frames, changed.data.frames))
        tried = estimate(changed, replace(data, shape=shape) if _is_shorter(added) else data)
        left = room.excess(tried)
        # The GPU comes first, since most ways to spare it take more of the host.
        aims = ["host"] if phase == "host" else on_gpu
        saves = max((over[name] - left.get(name, -1)) / (1 + over[name]) for name in aims)
        limit = max(advice.estimate.gpu_bytes(), room.gpu if phase == "host" else 0)
        if saves >= _WORTHWHILE and tried.gpu_bytes() <= limit:
            advice, config = _Advice(added, data.encodes_apart, tried), changed
    return advice


def _suggestions(config: Config) -> Iterator[tuple[str | None, list[str]]]:
    """Yield what each suggestion helps, and its overrides: a phase, None for several, or `host`.

    The suggestion with no overrides is to run `videodit encode` first.
    """
    trainer, shape = config.trainer, config.mesh_shape
    batch, ranks = f"data.global_batch_size={config.global_batch_size}", shape.data * shape.context
    if config.data.batch_size > 1:
        yield "training", ["data.batch_size=1", batch]
    if trainer.activation_checkpointing not in ("auto", "full", "offload"):
        lists = [
            f"trainer.{key}=[]"
            for key in trainer.changed("keep_activations", "offload_activations")
        ]
        yield "training", ["trainer.activation_checkpointing=full", *lists]
    yield None, []
    yield "encoding", ["data.offload_text_encoder=true"]
    if ranks > 1 and config.strategy.holds_whole_weights:
        yield None, ["strategy=fsdp"]
    yield "decoding", ["validation.tiled_decoding=true"]
    if config.strategy.label != "deepspeed":
        for size in (2, 4, 8):
            if shape.ulysses < size <= trainer.devices:
                yield "training", [f"strategy.ulysses={size}", batch]
    yield "training", ["trainer.activation_checkpointing=offload"]
    if config.trainable.lora is None:
        sharding = ["strategy=fsdp"] if config.strategy.holds_whole_weights else []
        offload = "strategy.offload=optimizer" if config.strategy.label == "deepspeed" else None
        yield None, [*sharding, offload or "strategy.cpu_offload=true"]
    else:
        whole = ["strategy=single"] if ranks == 1 and config.strategy.label != "single" else []
        yield None, [*whole, "trainer.offload_weights=idle_expert"]
        yield None, [*whole, "trainer.offload_weights=blocks"]
        yield None, ["strategy.cpu_offload=true"]
    yield "sampling", ["validation.paired=false"]
    if config.trainable.lora:  # a video is cut into more windows, so no footage is lost
        stride = config.model.geometry().frames_per_token
        for fifths in (3, 2):
            frames = (config.data.frames - 1) // stride * fifths // 5 * stride + 1
            yield "training", [f"data.frames={frames}"]
    yield None, ["validation.every=0"]
    yield "host", ["checkpoint.asynchronous=false"]
    yield "host", ["trainer.activation_checkpointing=full"]
    if config.trainable.lora:
        yield "host", ["adapter.base=fp8"]
        yield "host", ["adapter.base=nvfp4"]


def _is_shorter(added: Sequence[str]) -> bool:
    return "data.frames" in map(key_of, added)


def _with(overrides: Sequence[str], more: Sequence[str]) -> list[str]:
    """Add `more` to the overrides, in place of equal keys and of a replaced strategy's keys."""
    keys = set(map(key_of, more))
    stale = ("strategy.",) if "strategy" in keys else ()
    return [*(o for o in overrides if key_of(o) not in keys and not o.startswith(stale)), *more]


def _print_advice(config: Config, advice: _Advice, fits: bool) -> None:
    rows = []
    if advice.encode_first:
        rows.append(("first", "run `videodit encode`, and train on its tars"))
    if advice.overrides:
        rows.append(("add", " ".join(advice.overrides)))
    if _is_shorter(advice.overrides):
        rows.append(("", "with fewer data.frames it learns from shorter stretches of motion"))
    if "adapter.base" in map(key_of, advice.overrides):
        rows.append(("", "adapter.base rounds the frozen weights, so the LoRA differs a little"))
    needs = f"{in_gib(advice.estimate.gpu_bytes())} of each GPU"
    rows.append(("it takes", f"{needs}, and {in_gib(advice.estimate.node_bytes())} of each node"))
    if not fits:
        lora = "" if config.trainable.lora else "adapter=lora, "
        rows.append(
            ("try", f"{lora}more trainer.devices, or fewer data.frames or a smaller picture")
        )
    print_rows("This would" if fits else "Nothing that was tried would", rows)
