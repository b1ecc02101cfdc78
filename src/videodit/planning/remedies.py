"""Overrides that make a run fit a GPU, the cheapest first. Each is checked by a rehearsal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from videodit.config.compose import compose
from videodit.config.overrides import key_of
from videodit.config.specs import Config
from videodit.core.console import with_progress
from videodit.core.errors import UserError
from videodit.planning.estimate import Estimate, estimate
from videodit.planning.workload import Workload

_WORTHWHILE = 0.01
"""The least share of a phase's memory that a remedy must save."""


@dataclass(frozen=True)
class Advice:
    """The overrides that `videodit plan` suggests for a run that does not fit."""

    overrides: list[str]
    encode_first: bool
    """Whether it counts on data from `videodit encode`, which leaves no encoder on the GPU."""
    estimate: Estimate
    """The estimate once the advice is followed. It may still not fit."""


def advise(
    overrides: Sequence[str], config: Config, workload: Workload, found: Estimate, gpu_bytes: int
) -> Advice:
    """Try each remedy in turn until the run fits `gpu_bytes`, and keep those that help."""
    advice, remedies = Advice([], False, found), list(_remedies(config))
    has_sound = bool(config.model.geometry().latents.sound)
    for phase, remedy in with_progress(remedies, len(remedies), "Trying overrides"):
        best = advice.estimate
        over = [name for name in best.phases if best.gpu_bytes(name) > gpu_bytes]
        if not over or phase not in (*over, None):
            continue
        added, data = _with(advice.overrides, remedy), workload
        if not remedy or advice.encode_first:
            data = replace(workload, encodes=False)
        try:
            changed = compose(_with(overrides, added)).with_sound(has_sound)
        except UserError:  # it does not suit this model or these settings
            continue
        changed = changed.with_teacher_samples(config.teacher_samples)
        if changed == config and data.encodes == (workload.encodes and not advice.encode_first):
            continue
        tried = estimate(changed, data)
        gone = [name for name in over if name not in tried.phases]
        saves = (1 - tried.gpu_bytes(n) / best.gpu_bytes(n) for n in over if n not in gone)
        if (gone or max(saves) >= _WORTHWHILE) and tried.gpu_bytes() <= best.gpu_bytes():
            advice, config = Advice(added, data.encodes != workload.encodes, tried), changed
    return advice


def _remedies(config: Config) -> Iterator[tuple[str | None, list[str]]]:
    """Yield the phase that each remedy helps, or None for several, and its overrides.

    The remedy with no overrides is to run `videodit encode` first.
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
    yield None, ["validation.every=0"]


def _with(overrides: Sequence[str], more: Sequence[str]) -> list[str]:
    """Add `more` to the overrides, in place of equal keys and of a replaced strategy's keys."""
    keys = set(map(key_of, more))
    stale = ("strategy.",) if "strategy" in keys else ()
    return [*(o for o in overrides if key_of(o) not in keys and not o.startswith(stale)), *more]
