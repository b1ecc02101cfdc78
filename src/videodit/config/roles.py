"""The config's `roles` section: how a method's other models differ from the student."""

from typing import TYPE_CHECKING, Any

from pydantic import ValidationError, field_validator

from videodit.config.messages import explain_validation
from videodit.config.optim import OptimSpec
from videodit.config.targets import component
from videodit.core.nesting import flatten, merged
from videodit.core.paths import location
from videodit.core.spec import Spec
from videodit.lora import Adapter, LoRA, NoAdapter
from videodit.methods.method import STUDENT
from videodit.models.family import Family
from videodit.quant import Dense, Recipe

if TYPE_CHECKING:
    from videodit.config.specs import Config

OWN_WEIGHTS = "model"
"""The value of a role's `init_from` that means the weights which its `model` section brings."""


class RoleSpec(Spec):
    """How one role differs from its default.

    Each section holds changes to the default or, with a `_target_`, a whole new section.
    """

    init_from: str | None = None
    model: dict[str, Any] | None = None
    precision: dict[str, Any] | None = None
    adapter: dict[str, Any] | None = None
    optim: dict[str, Any] | None = None

    @field_validator("init_from")
    @classmethod
    def _location(cls, path: str | None) -> str | None:
        return path if path in (None, OWN_WEIGHTS) else location(str(path))


def role_config(config: "Config", name: str) -> "Config":
    """Return `config` with that role's sections in place of the student's."""
    if name == STUDENT:
        return config
    role, given = config.method.roles()[name], config.roles.get(name, RoleSpec())
    start = config.model_copy(update={"init_from": None})
    if role.starts_as:
        start = role_config(config, role.starts_as)
    adapter: Adapter = NoAdapter(merge=start.adapter.merge)
    if role.trains and isinstance(config.adapter, LoRA):
        own_start = {"init_from": ()} if role.starts_as else {}
        adapter = config.adapter.model_copy(update={"merge": adapter.merge} | own_start)
    precision = config.precision if role.quantized else Dense(_target_="videodit.quant.Dense")
    defaults = {"model": start.model, "precision": precision, "adapter": adapter}

    sections: dict[str, Any] = {"init_from": start.init_from}
    if given.init_from:
        sections["init_from"] = None if given.init_from == OWN_WEIGHTS else given.init_from
    elif given.model:  # another model's weights are not those of the run that init_from names
        sections["init_from"] = None
    for key, default in (defaults | {"optim": config.optim}).items():
        changes = getattr(given, key)
        sections[key] = _changed(f"roles.{name}", key, default, changes) if changes else default
    return config.model_copy(update=sections)


def check_role(config: "Config", name: str) -> None:
    """Raise ValueError if the role's settings are wrong or would have no effect.

    It reads none of a model's files, which a machine that only samples may lack.
    """
    key, given = f"roles.{name}", config.roles[name]
    if name == STUDENT:
        raise ValueError(f"{key} is what the rest of the config sets: remove it")
    if (role := config.method.roles().get(name)) is None:
        fix = "use method=dmd2"
        if name == "teacher":
            fix += ", or set method.teacher_weight"
        raise ValueError(f"{key} has no effect, since this method has no {name}: {fix}")
    own = role_config(config, name)
    if not role.trains and (given.optim or isinstance(own.adapter, LoRA)):
        fix = f"remove {key}.optim" if given.optim else f"give the file as {key}.adapter.merge"
        raise ValueError(f"the {name} does not train: {fix}")
    if given.precision:
        recipe = own.precision
        if recipe.start or recipe.damping_rate(1.0, 1.0) or recipe.calibration(2**31):
            raise ValueError(f"{key}.precision cannot have a start, damping or static scales")
        if recipe.compute_dtype not in ("auto", config.precision.compute_dtype):
            raise ValueError("all roles share one compute dtype: set precision.compute_dtype")
        if recipe.changes_attention and config.mesh_shape.ring > 1:
            raise ValueError(f"{key}.precision has FP4 attention: use strategy.ulysses, not ring")


def _changed(prefix: str, key: str, default: Spec, changes: dict[str, Any]) -> Spec:
    """Return the section `key` with `changes` applied to its default, checked by its class."""
    settings = default.model_dump(mode="json")
    if "_target_" in changes and key != "optim":
        settings = {"merge": settings["merge"]} if key == "adapter" else {}
        changes = {k: v for k, v in changes.items() if not (k == "merge" and v == [])}
    settings = merged(settings, changes)
    base_classes: dict[str, Any] = {"model": Family, "precision": Recipe, "adapter": Adapter}
    try:
        return (component(base_classes[key]) if key in base_classes else OptimSpec.model_validate)(
            settings
        )
    except ValidationError as error:
        lines = explain_validation(error, flatten(settings)).split("\n")
        raise ValueError("\n".join(f"{prefix}.{key}: {line}" for line in lines)) from None
