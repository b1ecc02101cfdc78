"""The weights with which each role starts or resumes training, and the checks of its adapters.

They go to `assembly.assemble`, with any LoRA factors kept apart from their base.

Checkpoints leave a teacher out. The run that it came from may train on or be deleted, so
`RUN/base-ROLE` keeps it, once for all the roles that start from it.
"""

from collections.abc import Iterable
from itertools import chain

from videodit.assembly import meta_model
from videodit.config.specs import Config
from videodit.core.chunks import LazyChunk, as_chunks, overlay
from videodit.core.errors import UserError
from videodit.files.store import Store
from videodit.lora.files import as_changes
from videodit.methods.method import STUDENT
from videodit.models.adapters import (
    Given,
    given_files,
    initial_factors,
    with_differences,
)
from videodit.models.family import Weights
from videodit.quant import Dense
from videodit.runs.checkpoints import Checkpoint
from videodit.runs.exports import open_export
from videodit.runs.initial_weights import InitialWeights
from videodit.runs.lineage import (
    Ids,
    check_adapters,
    ids_of_family,
    ids_of_files,
    joined,
)
from videodit.runs.record import BASE
from videodit.runs.weights import (
    BaseWeights,
    check_digest,
)


def starting_weights(
    config: Config,
    role: str,
    expert: str,
    *,
    checkpoint: Checkpoint | None,
    init_from: InitialWeights | None,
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
    if role == STUDENT and lora:
        if init_from and init_from.lora and expert in init_from.continued:
            base_digests.setdefault(expert, init_from.lora.record.base_digests[expert])
        base = check_digest(base, base_digests, expert)
    elif role != STUDENT and (lora or not trainable):
        base = check_digest(base, base_digests, part)
    if not lora:
        return base

    if checkpoint:
        return overlay(base, checkpoint.read(part))
    sources, factors = lora_start(role_config, expert, init_from)
    return chain(with_differences(base, sources), as_chunks(factors))


def lora_start(
    config: Config, expert: str, init_from: InitialWeights | None
) -> tuple[list[Given], Weights]:
    """Return what a new LoRA goes on from, and its factors. Reading those checks that it can."""
    family, lora = config.model, config.trainable.lora
    assert lora is not None
    sources = given_files(lora, family, expert)
    if init_from and init_from.lora and expert in init_from.continued:
        factors = init_from.lora.factors(family, expert)
        sources.insert(0, Given(f"init_from={config.init_from}", as_changes(factors)))
    model, _ = meta_model(family, Dense(), expert, config.trainable)
    return sources, initial_factors(lora, sources, family, model, expert, config.seed)


def start_ids(config: Config, init_from: InitialWeights | None) -> tuple[Ids, Ids]:
    """Return the ids of what a new run's base holds, and of what its LoRA goes on from."""
    family, lora = config.model, config.trainable.lora
    base, going_on = _ids_before_files(config, init_from)
    base = joined(base, ids_of_files(config.adapter.merge, family))
    return base, joined(going_on, ids_of_files(lora.init_from if lora else (), family))


def check_adapter_start(config: Config, init_from: InitialWeights | None) -> None:
    """Raise UserError unless a new run can take its adapter files, and go on with any LoRA."""
    family, lora = config.model, config.trainable.lora
    files = config.adapter.merge + (lora.init_from if lora else ())
    model = f"init_from={config.init_from}" if init_from else family.origin()
    if files:
        check_adapters(files, family, joined(*_ids_before_files(config, init_from)), model)
    if not lora or not (lora.init_from or (init_from and init_from.continued)):
        return
    if init_from and init_from.continued and config.adapter.merge:
        raise UserError(
            f"{model} has a LoRA that would go on training on another base than its own: remove "
            "adapter.merge, or give that LoRA's file as adapter.init_from in place of init_from"
        )
    for expert in family.trained_experts():
        for _factor in lora_start(config, expert, init_from)[1]:
            pass  # reading a factor checks it


def _ids_before_files(config: Config, init_from: InitialWeights | None) -> tuple[Ids, Ids]:
    return init_from.lineage() if init_from else (ids_of_family(config.model), {})


def frozen_experts(config: Config, role: str) -> list[str]:
    """Return the experts that a role runs, and whose weights its checkpoints leave out."""
    is_saved = config.method.roles()[role].trains and not config.role(role).trainable.lora
    saved = config.model.trained_experts() if is_saved else []
    return [expert for expert in config.loaded_experts(role) if expert not in saved]


def keeper_of(config: Config, role: str) -> str | None:
    """Return the role in whose folder the run keeps this role's `init_from`, if any does.

    That is the first one that needs the same weights. A student with a LoRA has a copy anyway.
    """
    source = config.role(role).init_from
    if config.trainable.lora and source == config.init_from:
        return STUDENT
    others = (name for name in config.method.roles() if name != STUDENT)
    same = (name for name in others if config.role(name).init_from == source)
    return next((name for name in same if frozen_experts(config, name)), None)


def folder_for(role: str) -> str:
    """Return the name of the run's folder that keeps a role's frozen weights."""
    return f"{BASE}-{role}"


def find_role_weights(
    config: Config, checkpoint: Checkpoint | None, students: InitialWeights | None
) -> dict[str, InitialWeights]:
    """Return the `init_from` weights of each other role, unless the checkpoint has all it needs."""
    found = {}
    for name in config.method.roles():
        if name == STUDENT:
            continue
        own, keeper = config.role(name), keeper_of(config, name)
        if not own.init_from or (checkpoint and not frozen_experts(config, name)):
            continue
        if keeper == STUDENT and students:
            found[name] = students
        elif checkpoint and (kept := _kept(checkpoint.folder.parent.parent, str(keeper))):
            found[name] = kept
        else:
            try:
                (weights := InitialWeights.find(own.init_from, own)).check(own)
                check_adapter_start(own, weights)
            except UserError as error:
                raise UserError(f"the {name}'s {error}") from None
            found[name] = weights
    return found


def _kept(run: Store, role: str) -> InitialWeights | None:
    record = open_export(folder := run / folder_for(role))
    return InitialWeights(folder, record) if record else None
