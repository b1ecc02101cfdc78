"""Where a launch picks up, and whether its config may continue what is saved."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from videodit.assembly import meta_model
from videodit.cluster import placement
from videodit.cluster.world import World
from videodit.config.identity import BATCH, LENGTH, keys_of, teacher_sampler, training_keys
from videodit.config.overrides import quoted_text
from videodit.config.specs import Config
from videodit.core.console import warn
from videodit.core.errors import Damaged, UserError
from videodit.data.source import Source
from videodit.files import paths
from videodit.files.store import Store
from videodit.methods.method import STUDENT
from videodit.quant.conversions import calibrated_format
from videodit.quant.low_rank import is_branch
from videodit.quant.recipe import LAYER_KEYS
from videodit.runs.checkpoints import Checkpoint, incomplete, run_of
from videodit.runs.folder import RunFolder
from videodit.runs.inputs import changed_files, changed_inputs, has_only_moved, inputs_of, moved
from videodit.runs.record import IN_EXPORT, Record, check_export
from videodit.runs.saved import SavedModel
from videodit.runs.settings import (
    as_override,
    command,
    differing_keys,
    given_keys,
    new_run,
    qat_reason,
)
from videodit.runs.start_weights import find_init_from, find_role_weights

_OTHER_WEIGHTS = ("model.", "task._target_", "init_from", "adapter.merge", "adapter.init_from")
"""Keys whose change asks for another start than the run's own weights."""


@dataclass(frozen=True)
class StartPoint:
    """Where a launch begins: at a checkpoint, at given weights, or at the model's own."""

    checkpoint: Checkpoint | None = None
    weights: SavedModel | None = None
    exported_step: int = 0
    origin: str | None = None
    redo_from: int | None = None
    """After `resume=PATH`, the first step whose saved state no longer belongs to the run."""
    global_batch_size: int | None = None
    """The run's first global batch size, if the config leaves it to the number of devices."""
    base: str | None = None
    """Where the run keeps the initial weights that its checkpoints leave out."""
    roles: dict[str, SavedModel] = field(default_factory=dict)
    """The initial weights of the roles other than the student."""
    calibrated: SavedModel | None = None
    """The calibrated model that a new run starts from, whose scales its weights keep."""
    stopped: bool = False
    """Whether a callback ended the run at this checkpoint, so that no step is left to take."""
    code: dict[str, str] = field(default_factory=dict)
    """The digests of the user's own classes, as they were when the run last saved."""
    inputs: dict[str, dict[str, str]] = field(default_factory=dict)
    """The digests of the models and adapter files that the run began with."""
    given: list[str] = field(default_factory=list)
    """The keys that the user has set, and each `group=choice`."""

    @property
    def step(self) -> int:
        return self.checkpoint.record.step if self.checkpoint else 0

    @property
    def calibration(self) -> dict[str, Any]:
        """How the model that the run began with was calibrated, if it was."""
        source = self.checkpoint or self.calibrated
        return source.record.calibration if source and source.record else {}

    @property
    def folds(self) -> dict[str, str]:
        """The ids of that calibration's folds, as `Record.folds` has them."""
        source = self.checkpoint or self.calibrated
        return source.record.folds if source and source.record else {}

    def branch_ranks(self, expert: str) -> tuple[tuple[str, int], ...]:
        """Return each layer to which that calibration gave a branch, with its rank."""
        shapes: dict[str, Sequence[int]] = {}
        if self.weights:
            shapes = {name: t.shape for name, t in self.weights.branch(expert).items()}
        elif self.checkpoint and self.calibration:
            regions = (chunk.region for chunk in self.checkpoint.read(f"{STUDENT}/{expert}"))
            shapes = {region.name: region.shape for region in regions if is_branch(region.name)}
        downs = (name for name in sorted(shapes) if name.endswith(".down"))
        return tuple((name.rsplit(".", 2)[0], shapes[name][0]) for name in downs)


def saved_record(folder: RunFolder, config: Config) -> Record | None:
    """Return the record of what a launch would continue, ahead of the lock and of any check."""
    record = folder.newest_record()
    if record is None and config.resume not in ("auto", "never"):
        return _chosen(config.resume).record
    return record


def checked_start(
    folder: RunFolder, config: Config, sources: list[Source], callbacks: list[str], world: World
) -> StartPoint:
    """Find where the run stands, at a checkpoint whose every byte is right. All ranks must call it.

    `callbacks` names the user's callbacks. A run that one of them stopped stays finished.
    """
    while True:
        start = world.on_rank_zero(lambda: _find_start(folder, config, sources, callbacks))
        if start.checkpoint is None or start.exported_step == config.trainer.max_steps:
            return start
        try:
            start.checkpoint.check(world)
            return start
        except Damaged as error:
            is_named = start.redo_from is not None or start.step in folder.checkpoints.damaged
            if is_named:
                raise incomplete(start.checkpoint.folder, error) from None
            folder.checkpoints.pass_over(start.step, error)


def _find_start(
    folder: RunFolder, config: Config, sources: list[Source], callbacks: list[str]
) -> StartPoint:
    """Find where the run stands. Refuse a folder that it would destroy, or continue wrongly."""
    path = None if config.resume in ("auto", "never") else config.resume
    newest = folder.checkpoints.newest(or_refuse=path is None)
    exported = _exported(folder, newest, config)
    records = {folder.store: newest.record if newest else None, folder.export: exported}
    saved = {place: record for place, record in records.items() if record}
    if exported and not exported.training_keys:
        raise UserError(
            f"{folder.export} is not known to be from a run in this folder: move it away, or set "
            "another run.dir"
        )
    if not saved:
        folder.refuse_foreign_files()
    elif config.resume == "never" and not placement.was_requeued():
        raise UserError(f"{folder.store} holds a run: use resume=auto, or set a new run.dir")

    first = next(iter(saved.values()), None)
    origin = first.origin if first else None
    if first and origin and moved(origin, first, folder.store) == path:
        origin = path
    is_same_origin = path in (None, origin)
    start = StartPoint(newest, exported_step=exported.step if exported else 0, origin=origin)
    # A path is followed once. Otherwise every restart of the same command would go back to it.
    if path and (path != origin or not (newest or start.exported_step == config.trainer.max_steps)):
        chosen = _chosen(path)
        saved[chosen.folder] = chosen.record
        start = replace(start, origin=path)
        step, own = chosen.record.step, folder.checkpoints.holds(chosen)
        if not (own and step == start.step >= start.exported_step):
            start = StartPoint(chosen, origin=path, redo_from=step + 1 if own else step)

    if size := kept_batch_size(config, next(iter(saved.values()), None)):
        start, config = replace(start, global_batch_size=size), config.with_global_batch_size(size)
    for place, record in saved.items():
        _check_same_run(config, sources, record, place, folder.store)
    was_damaged = start.exported_step in folder.checkpoints.damaged
    if start.step < start.exported_step < config.trainer.max_steps and not was_damaged:
        raise UserError(
            f"{folder.export} is from step {start.exported_step}, which has no checkpoint: set "
            f"another run.dir, or move it away to train on from step {start.step}"
        )
    if last := (start.checkpoint.record if start.checkpoint else exported):
        stopped = is_same_origin and _stays_stopped(last, start, config, callbacks)
        start = replace(start, code=last.code, stopped=stopped)
    inputs = inputs_of(training_keys(config), last)
    start = replace(start, inputs=inputs, given=given_keys(config, last))
    if start.checkpoint:
        if start.exported_step != config.trainer.max_steps:
            _check_inputs(config, start.checkpoint, folder.store)
        if start.checkpoint.record.calibration:
            _check_layout(config)
        weights = SavedModel.base_of(start.checkpoint, config)
        roles = find_role_weights(config, start.checkpoint, weights)
        return replace(start, weights=weights, roles=roles)
    if start.exported_step == config.trainer.max_steps:
        return start
    new = first_start(config)
    return replace(start, weights=new.weights, roles=new.roles, calibrated=new.calibrated)


def first_start(config: Config) -> StartPoint:
    """Return the start of a new run: step 0, with the weights of `init_from` if it is set."""
    weights = find_init_from(config)
    roles = find_role_weights(config, None, weights)
    calibrated = None
    if weights and weights.record and weights.record.calibration:
        _check_calibrated_start(config, weights.record)
        calibrated = weights
    elif config.trainable.fixed_codes or config.validation.keep_best is True:
        key = "optim.fixed_codes" if config.trainable.fixed_codes else "validation.keep_best"
        raise UserError(f"{key} needs a calibrated model as init_from: remove it")
    if config.lora_rounding == "beside" and not calibrated:
        raise UserError("adapter.rounding=beside needs a calibrated model as init_from: remove it")
    if config.lora_rounding == "merged" and not config.precision.keeps_calibrated_scales:
        raise UserError("adapter.rounding is for precision=nvfp4_qat: remove it")
    reason = "init_from is calibrated already" if calibrated else qat_reason(config)
    if config.lora_rounding == "after" and reason:
        raise UserError(f"adapter.rounding=after trains dense, but {reason}: remove one of them")
    if config.trainable.fixed_codes and "optim.lr" in config.given:
        raise UserError(
            "optim.lr has no effect, since the calibrated codes stay fixed: set optim.relative_lr "
            "for what does train, or add optim.fixed_codes=false to train all weights"
        )
    if config.optim.changed("relative_lr") and not config.trainable.fixed_codes:
        raise UserError("optim.relative_lr is for optim.fixed_codes: use optim.lr")
    given = given_keys(config, None)
    return StartPoint(weights=weights, roles=roles, calibrated=calibrated, given=given)


def _stays_stopped(record: Record, start: StartPoint, config: Config, callbacks: list[str]) -> bool:
    """Return whether nothing that could have stopped the run early has changed since."""
    return (
        record.stopped_by is not None
        and record.step == start.step
        and set(record.stopped_by) <= set(callbacks)
        and record.training_keys[LENGTH] == config.trainer.max_steps
    )


def _exported(folder: RunFolder, newest: Checkpoint | None, config: Config) -> Record | None:
    """Return the record of the run's export, unless that is damaged and will be made again."""
    try:
        record = Record.load(folder.export, IN_EXPORT)
        is_last = record and (record.step == config.trainer.max_steps or record.stopped_by)
        return check_export(folder.export) if is_last else record
    except Damaged as error:
        if newest is None:
            raise
        warn(f"{error.location} is damaged, so the export is made again")
        return None


def _chosen(path: str) -> Checkpoint:
    if checkpoint := Checkpoint.find(path):
        return checkpoint
    raise UserError(
        f"resume={path} is not a checkpoint or a run that has one: give a folder such as "
        "RUN/checkpoints/step-000500, or auto"
    )


def kept_batch_size(config: Config, record: Record | None) -> int | None:
    """Return the batch size to keep, if the run took its own from the number of devices."""
    if config.data.global_batch_size or not record or not record.batch_was_default:
        return None
    if record.config["data"]["batch_size"] != config.data.batch_size:
        return None
    size: int = record.training_keys[BATCH]
    if size % config.batch_across_ranks:
        raise UserError(
            f"this run has {size} samples in a step, which cannot be shared out in batches of "
            f"{config.batch_across_ranks}: use fewer devices, give the extra ones to "
            "strategy.ulysses, or set data.global_batch_size and a new run.dir for another run"
        )
    return size


def _check_same_run(
    config: Config, sources: list[Source], before: Record, place: Store, own: Store
) -> None:
    """Raise UserError unless a launch in the folder `own` may continue what `place` has saved."""
    run = own if place in (own, own / "export") else run_of(place)
    was, now = keys_of(before.config, before.training_keys[BATCH]), training_keys(config)
    if config.teacher_samples:
        was |= teacher_sampler(before.config["validation"])
        now |= teacher_sampler(config.validation.model_dump(mode="json"))
    changed = set(differing_keys(config, was, now))
    if now[LENGTH] > was[LENGTH]:
        changed.remove(LENGTH)
    before = replace(before, training_keys=was)
    changed -= {key for key in changed if has_only_moved(key, now.get(key), before, run)}
    is_same_data = [source.stats.fingerprint for source in sources] == before.data_fingerprint
    with_project = paths.with_paths(was, lambda path: moved(path, before, run))
    changed -= {key for key in ("data.train", "data.root") if with_project[key] == now[key]}
    if is_same_data:  # however the clips and captions are found
        changed -= {"data.train", "data.root", "data.video_column", "data.caption_column"}
    elif config.trainer.epochs and config.trainer.epochs == before.config["trainer"]["epochs"]:
        changed.discard(LENGTH)  # it follows from the data
    if is_same_data and not changed:
        return

    lines = [f"{run} holds a run with other settings:"] if changed else []
    lines += [f"  {key}: was {was.get(key)}, is now {now.get(key)}" for key in sorted(changed)]
    files = [] if is_same_data else changed_files(run, before.data_fingerprint, sources)
    is_other_data = files or not (is_same_data or any(key.startswith("data.") for key in changed))
    if is_other_data:
        what = "have changed" if files else "have changed, or are now read differently,"
        lines += [f"the clips or captions of data.train {what} since {run} began", *files]
    can_be_typed = all(key in was and key in now and "_target_" not in key for key in changed)
    if can_be_typed and not is_other_data and not (LENGTH in changed and config.trainer.epochs):
        earlier = [as_override(key, was[key]) for key in sorted(changed)]
        lines += ["To continue it as it was:", f"  {command(config, *earlier, f'run.dir={own}')}"]
    if any(key.startswith(_OTHER_WEIGHTS) for key in changed):
        lines += ["To begin a new run:", f"  {new_run(config, own, None)}"]
    else:
        advised = new_run(config, own, run if run == own else place)
        lines += ["To train on from its weights, in a new run:", f"  {advised}"]
    raise UserError("\n".join(lines))


def _check_inputs(config: Config, checkpoint: Checkpoint, own: Store) -> None:
    """Raise UserError if the run would go on with another model than the one it began with."""
    for key, file in changed_inputs(config, checkpoint.record):
        weights = None if config.trainable.lora else checkpoint.folder  # a LoRA needs its base
        raise UserError(
            f"{file}, of {key}, has changed since this run began: put it back, or begin a new run:"
            f"\n  {new_run(config, own, weights)}"
        )


def _check_calibrated_start(config: Config, record: Record) -> None:
    """Raise UserError unless the run's first forward pass would be the calibrated model's."""
    recipe, family, start = config.precision, config.model, f"init_from={config.init_from}"
    saved = record.config["precision"]
    kind, keeps_scales = calibrated_format(saved)
    if not keeps_scales:
        raise UserError(f"{start} is calibrated for {kind}: start from the model it was made of")
    if recipe.format_name == kind and not recipe.keeps_calibrated_scales:
        raise UserError(
            f"{start} is calibrated, which this precision's own rounding would undo: start from "
            "the model it was made of"
        )
    if not recipe.keeps_calibrated_scales or recipe.steps_before_qat(config.trainer.max_steps):
        raise UserError(
            f"{start} is calibrated, which dense steps would undo: use precision=nvfp4_qat "
            "precision.start=0"
        )
    theirs = recipe.model_copy(update={key: saved.get(key) for key in LAYER_KEYS})
    for expert in family.experts():
        own, other = (meta_model(family, each, expert)[1] for each in (recipe, theirs))
        if (own.gemms.keys(), own.damped.keys()) != (other.gemms.keys(), other.damped.keys()):
            keys = [key for key in LAYER_KEYS if getattr(recipe, key) != saved.get(key)]
            fix = " ".join(_override(key, saved.get(key)) for key in keys)
            raise UserError(f"{start} is calibrated for other layers: use {fix}")
    if recipe.fuses_scales != (fused := saved.get("fused_scales") is True):
        fix = _override("fused_scales", fused)
        raise UserError(f"{start} is calibrated for other global scales: use {fix}")
    if family.trained_experts() != list(family.experts()):
        raise UserError(
            f"{start} is calibrated: train all of its experts, which keeps their scales"
        )
    lora = config.trainable.lora
    if config.adapter.merge or (lora and lora.init_from):
        raise UserError(
            f"{start} is calibrated, so a LoRA for its base no longer fits it: give that to "
            "`videodit quantize` as --lora"
        )
    for name in config.method.roles():
        if name != STUDENT and config.role(name).init_from == config.init_from:
            raise UserError(
                f"the {name} would start from the rounded weights of {start}: name the dense model "
                f"in roles.{name}.init_from, as a run or as `model` for the pretrained one"
            )
    _check_layout(config)


def _override(key: str, value: object) -> str:
    """Return a setting of the precision as it is typed in a shell."""
    text = quoted_text(value) if isinstance(value, str) else json.dumps(value)
    return shlex.quote(f"precision.{key}={text}")


def _check_layout(config: Config) -> None:
    if config.mesh_shape.tensor > 1:
        raise UserError("a calibrated model's scales are not split: remove strategy.tensor")
