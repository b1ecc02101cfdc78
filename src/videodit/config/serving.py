"""The config of a model that is being sampled, exported or evaluated, and not trained."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from videodit.config.compose import checked, composed_settings
from videodit.config.isolation import CONFIG_DIR
from videodit.config.overrides import key_of, parse_values
from videodit.config.specs import Config
from videodit.config.targets import target_class
from videodit.config.validation import NO_DENSE_STEPS
from videodit.config.variants import Variants
from videodit.core.errors import UserError
from videodit.methods.method import Method

_OVERRIDABLE_SECTIONS = ("model", "task", "precision", "data", "validation")
_TASKS = ("t2v", "i2v", "flf2v", "vace")

RUN_ONLY_SECTIONS = ("method", "optim", "logger", "callbacks", "roles")
"""Sections that serving replaces unread, as it does `strategy`. An export records the run's own."""
_WITHOUT_TRAINING: dict[str, Any] = {
    "optim": {"lr": 0, "warmup_steps": 0, "max_grad_norm": 0}
    | dict.fromkeys(["betas", "eps", "weight_decay", "decay_fraction"]),
    "logger": {"_target_": "videodit.tracking.Local"},
    "callbacks": {},
    "roles": {},
    "optimized_metric": ...,
    "strategy": {"_target_": "videodit.parallel.SingleDevice"},
    "trainer.devices": 1,
    "trainer.num_nodes": 1,
    "trainer.offload_weights": ...,
    "data.batch_size": 1,
    "log.quantization_every": 0,
    "validation.every": 1,
}


class SavedMethod(Method):
    """Stands in for a saved model's method, of which serving needs only its `method_traits`.

    What a method decides about sampling, such as DMD2's few steps, is in the `validation` section.
    """

    traits: dict[str, bool]

    @property
    def needs_videos(self) -> bool:
        return self.traits["needs_videos"]

    @property
    def takes_teacher_samples(self) -> bool:
        return self.traits.get("takes_teacher_samples", False)

    @property
    def shortens_sampling(self) -> bool:
        return self.traits["shortens_sampling"]

    def loss(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UserError("a loaded model's config cannot train: compose one with init_from=PATH")


def method_traits(method: Method) -> dict[str, bool]:
    """Return what calibration and `videodit compare` ask of a method, for a run to record."""
    traits = {"needs_videos": method.needs_videos, "shortens_sampling": method.shortens_sampling}
    if method.takes_teacher_samples:
        traits["takes_teacher_samples"] = True
    return traits


def serving_config(
    settings: Mapping[str, Any],
    traits: Mapping[str, bool],
    changes: Mapping[str, Any],
    overrides: Sequence[str] = (),
) -> Config:
    """Return a run's saved config for one device, after `changes` and the user's `overrides`.

    It needs none of the run's method, optimizer, logger, callback or strategy classes.
    """
    method = {
        "_target_": f"{__name__}.{SavedMethod.__name__}",
        "traits": dict(traits) or _unrecorded_traits(settings),
    }
    return with_overrides(settings, {**_WITHOUT_TRAINING, "method": method, **changes}, overrides)


def _unrecorded_traits(settings: Mapping[str, Any]) -> dict[str, bool]:
    """Return the method's traits for a record of format 4 or earlier, which lacks them."""
    try:
        section = settings["method"]
        return method_traits(target_class(section, Method).model_validate(section))  # type: ignore[type-abstract]
    except Exception:  # a user's class may be gone, or have changed in any way
        few_steps = settings["validation"].get("solver") == "renoise"
        return {"needs_videos": False, "shortens_sampling": few_steps}


def with_overrides(
    settings: Mapping[str, Any], changes: Mapping[str, Any], overrides: Sequence[str] = ()
) -> Config:
    """Return a saved config after `changes`, by dotted key, and then the user's `overrides`.

    A change to `...` removes its key.
    """
    changed, given = copy.deepcopy(dict(settings)), _parsed(overrides)
    if given.keys() & {"precision", "precision.weight_only"}:  # they were for the saved precision
        changed["validation"] |= NO_DENSE_STEPS
    for key, value in [*changes.items(), *sorted(given.items(), key=lambda item: "." in item[0])]:
        if key in given and "." not in key:
            if key not in ("precision", "task"):
                raise UserError(f"{key}={value} cannot change for a saved model: remove it")
            family = changed["model"]["family"]  # a user's own family has no configs at hand
            model = [f"model={family}"] if Variants(family).files else []
            value = composed_settings([*model, f"{key}={value}"])[key]
        *path, leaf = key.split(".")
        section = changed
        for name in path:
            section = section.setdefault(name, {})
            if not isinstance(section, dict):
                raise UserError(
                    f"{key} is not a setting: `videodit train --cfg job` lists them all"
                )
        section.pop(leaf, None)
        if value is not ...:
            section[leaf] = copy.deepcopy(value)
    if isinstance(precision := changed["precision"], dict) and "damping" in precision:
        precision["damping"] = settings["precision"].get("damping", 0.0)  # only training has it
    config = checked(changed)
    if {**changes, **given}.get("validation.negative_prompt") and not config.validation.is_guided:
        raise UserError("a negative prompt has no effect without guidance: give a guidance above 1")
    return config


def compose_for_pretrained(location: str, overrides: Sequence[str]) -> Config:
    """Return a config with the first family and task that suit it, unless `overrides` choose."""
    chosen, folders = _parsed(overrides), sorted((CONFIG_DIR / "model").glob("*/"), reverse=True)
    ways = {}
    for folder in (f for f in folders if chosen.get("model", f.name) == f.name):
        variants = Variants(folder.name)
        if location in variants.files and "nano" not in location:
            ways = {folder.name: f"model.variant={location}"}
            break
        ways[folder.name] = f"model.pretrained={location}"
        if variants.for_pretrained(location) != "pretrained":
            ways = {folder.name: ways[folder.name]}
            break
    errors = []
    for family, way in ways.items():
        for task in [chosen["task"]] if "task" in chosen else _TASKS:
            try:
                return checked(
                    composed_settings([f"model={family}", f"task={task}", way, *overrides])
                )
            except UserError as error:
                errors.append(str(error))
    reasons = [error for error in errors if "was not built for" not in error] or errors
    raise UserError(
        f"{location} is not a run, checkpoint or export, and does not open as a pretrained model: "
        f"{reasons[0] if reasons else 'no such family exists'}"
    )


def _parsed(overrides: Sequence[str]) -> dict[str, Any]:
    if isinstance(overrides, str):
        raise UserError(f"overrides should be a list: use {overrides.split()}")
    for key in map(key_of, overrides):
        if key.partition(".")[0] not in _OVERRIDABLE_SECTIONS:
            sections = ", ".join(_OVERRIDABLE_SECTIONS)
            raise UserError(f"{key} has no effect here: only keys of {sections} do")
    return parse_values(overrides)
