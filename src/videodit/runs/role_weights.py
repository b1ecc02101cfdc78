"""The weights that a method's other roles start from, and the run's own copies of the frozen ones.

Checkpoints leave a teacher out. The run that it came from may train on or be deleted, so
`RUN/base-ROLE` keeps it, once for all the roles that start from it.
"""

from videodit.config.specs import Config
from videodit.core.errors import UserError
from videodit.methods.method import STUDENT
from videodit.runs.checkpoints import Checkpoint
from videodit.runs.exports import open_export
from videodit.runs.initial_weights import InitialWeights
from videodit.runs.record import BASE
from videodit.runs.start_weights import check_adapter_start
from videodit.runs.store import Store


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
