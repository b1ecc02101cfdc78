"""The weights with which each role starts or resumes training, and the checks of its adapters.

They go to `assembly.assemble`, with any LoRA factors kept apart from their base.

Checkpoints leave a teacher out. The run that it came from may train on or be deleted, so
`RUN/base-ROLE` keeps it, once for all the roles that start from it.
"""

from collections.abc import Iterable, Sequence
from itertools import chain

from videodit.assembly import meta_model
from videodit.config.identity import run_digest, training_keys
from videodit.config.specs import Config
from videodit.core.chunks import LazyChunk, as_chunks, overlay
from videodit.core.console import warn
from videodit.core.errors import UserError
from videodit.lora.files import as_changes
from videodit.methods.method import STUDENT
from videodit.models.adapters import (
    Given,
    attach,
    check_only_for_experts,
    initial_factors,
    with_changes,
)
from videodit.models.family import Weights
from videodit.quant import Dense
from videodit.runs.checkpoints import Checkpoint, run_of
from videodit.runs.lineage import Ids, check_adapters, ids_of_family, ids_of_files, joined, with_ids
from videodit.runs.record import BASE
from videodit.runs.saved import SavedModel
from videodit.runs.weights import BaseWeights, check_digest


def find_init_from(config: Config) -> SavedModel | None:
    """Open a new run's `init_from`, if it has one.

    Raise UserError unless the run can start there, take its adapter files, and continue any LoRA.
    """
    init_from = SavedModel.for_run(config) if config.init_from else None
    family, lora = config.model, config.trainable.lora
    name = f"init_from={config.init_from}" if init_from else family.origin()
    if files := config.adapter.merge + (lora.init_from if lora else ()):
        check_adapters(files, family, joined(*_ids_before_files(config, init_from)), name)
        check_only_for_experts(files, family)
    continues = init_from and init_from.continued
    if continues and config.adapter.merge:
        raise UserError(
            f"{name} has a LoRA that would go on training on another base than its own: remove "
            "adapter.merge, or give that LoRA's file as adapter.init_from in place of init_from"
        )
    if lora and (lora.init_from or continues):
        for expert in family.trained_experts():
            for _factor in _lora_start(config, expert, init_from)[1]:
                pass  # reading a factor checks it
    return init_from


def find_role_weights(
    config: Config, checkpoint: Checkpoint | None, students: SavedModel | None
) -> dict[str, SavedModel]:
    """Return the `init_from` weights of each other role, unless the checkpoint has all it needs."""
    found = {}
    for name in config.method.roles():
        if name == STUDENT:
            continue
        own, keeper = config.role(name), keeper_of(config, name)
        if not own.init_from or (checkpoint and not _frozen_experts(config, name)):
            continue
        weights = students if keeper == STUDENT else None
        if checkpoint and not weights:
            weights = SavedModel.copy_in(checkpoint.folder.parent.parent / folder_for(keeper), own)
        try:
            if weights := weights or find_init_from(own):
                found[name] = weights
        except UserError as error:
            raise UserError(f"the {name}'s {error}") from None
    return found


def keeper_of(config: Config, role: str) -> str | None:
    """Return the role in whose folder the run keeps this role's `init_from`, if any does.

    That is the first one that needs the same weights. A student with a LoRA has a copy anyway.
    """
    source = config.role(role).init_from
    if config.trainable.lora and source == config.init_from:
        return STUDENT
    others = (name for name in config.method.roles() if name != STUDENT)
    same = (name for name in others if config.role(name).init_from == source)
    return next((name for name in same if _frozen_experts(config, name)), None)


def folder_for(role: str | None) -> str:
    """Return the name of the run's folder that keeps a role's frozen weights."""
    return f"{BASE}-{role}"


def _frozen_experts(config: Config, role: str) -> list[str]:
    """Return the experts that a role runs, and whose weights its checkpoints leave out."""
    is_saved = config.method.roles()[role].trains and not config.role(role).trainable.lora
    saved = config.model.trained_experts() if is_saved else []
    return [expert for expert in config.loaded_experts(role) if expert not in saved]


def starting_weights(
    config: Config,
    role: str,
    expert: str,
    *,
    checkpoint: Checkpoint | None,
    init_from: SavedModel | None,
    base_digests: dict[str, str],
) -> Iterable[LazyChunk]:
    """Return the weights with which one expert of a role starts or resumes training.

    The digest of a frozen base is added to `base_digests`, or checked against the one there.
    """
    trainable, part = config.trainables(role)[expert], f"{role}/{expert}"
    role_config, lora = config.role(role), trainable.lora if trainable else None
    if checkpoint and trainable and not lora:
        return checkpoint.read(part)

    base = BaseWeights.of(role_config, init_from).read(expert)
    if init_from and role != STUDENT:  # only the student keeps a calibration's branch apart
        base = with_changes(base, as_changes(init_from.branch(expert)), 1.0)
    if role == STUDENT and lora:
        if init_from and init_from.record and expert in init_from.continued:
            base_digests.setdefault(expert, init_from.record.base_digests[expert])
        base = check_digest(base, base_digests, expert)
    elif role != STUDENT and (lora or not trainable):
        base = check_digest(base, base_digests, part)
    if init_from and not (checkpoint and trainable):
        base = chain(base, _learned_start(role_config, role, expert, init_from))
    if init_from and trainable and role == STUDENT:
        branch = init_from.branch(expert).items()
        base = chain(base, as_chunks((n.replace(".lora.", ".branch."), t) for n, t in branch))
    if not lora:
        return base

    if checkpoint:
        return overlay(base, checkpoint.read(part))
    sources, factors = _lora_start(role_config, expert, init_from)
    for source in sources:  # add what trained whole beside the LoRAs that this one goes on from
        whole = {name: change for name, change in source.changes.items() if change.down is None}
        base = with_changes(base, whole, source.scale)
    return chain(base, as_chunks(factors))


def _learned_start(
    config: Config, role: str, expert: str, init_from: SavedModel
) -> Iterable[LazyChunk]:
    """Return the parameters of `init_from`'s precision that this role's precision has too."""
    if not (learned := init_from.learned(expert)):
        return ()
    model, _ = meta_model(config.model, config.precision, expert)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    if role == STUDENT and expert not in config.model.trained_experts():
        shapes = {}  # no checkpoint would hold them
    kept = {name: t for name, t in learned.items() if shapes.get(name) == t.shape}
    if role == STUDENT and (left := sorted(learned.keys() - kept.keys())):
        warn(f"this run leaves out what the precision of init_from learned, such as {left[0]}")
    return as_chunks(kept.items())


def _lora_start(
    config: Config, expert: str, init_from: SavedModel | None
) -> tuple[list[Given], Weights]:
    """Return what a new LoRA goes on from, and its factors. Reading those checks that it can."""
    family, lora = config.model, config.trainable.lora
    assert lora is not None
    files = attach(lora.init_from, family, expert)
    sources = [Given(file.path, changes.by_tensor, file.scale) for file, changes in files]
    if init_from and expert in init_from.continued:
        changes = as_changes(init_from.factors(expert))
        sources.insert(0, Given(f"init_from={config.init_from}", changes))
    model, _ = meta_model(family, Dense(), expert, config.trainable)
    return sources, initial_factors(lora, sources, family, model, expert, config.seed)


def run_ids(
    config: Config,
    checkpoint: Checkpoint | None,
    init_from: SavedModel | None,
    data_fingerprint: Sequence[str],
) -> tuple[str, Ids, Ids]:
    """Return the `run_digest`, `base_ids` and `trained_ids` that a run records."""
    family, lora = config.model, config.trainable.lora
    if checkpoint:
        record = with_ids(checkpoint.record, run_of(checkpoint.folder), family)
        return record.run_digest, record.base_ids, record.trained_ids
    digest = run_digest(training_keys(config), data_fingerprint)
    base, continued = _ids_before_files(config, init_from)
    base = joined(base, ids_of_files(config.adapter.merge, family))
    continued = joined(continued, ids_of_files(lora.init_from if lora else (), family))
    return digest, base, joined(continued, {e: [digest] for e in family.trained_experts()})


def _ids_before_files(config: Config, init_from: SavedModel | None) -> tuple[Ids, Ids]:
    """Return the ids of what a new run's base starts with, and of what its LoRA does."""
    if not (init_from and init_from.record):
        return ids_of_family(config.model), {}
    trained = init_from.record.trained_ids
    continued = {expert: ids for expert, ids in trained.items() if expert in init_from.continued}
    merged = {expert: ids for expert, ids in trained.items() if expert not in continued}
    return joined(init_from.record.base_ids, merged), continued
