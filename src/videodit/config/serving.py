"""The config of a model that is being sampled, exported or evaluated, and not trained."""

import copy
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NoReturn

from pydantic import ValidationError

from videodit.config.compose import checked, composed_settings
from videodit.config.messages import explain_validation
from videodit.config.overrides import key_of, parse_values
from videodit.config.specs import Config
from videodit.config.targets import (
    CONFIG_DIR,
    check_named_class,
    component,
    has_moved,
    shipped_targets,
    target_class,
)
from videodit.config.validation import NO_DENSE_STEPS
from videodit.config.variants import Variants
from videodit.core.errors import UserError
from videodit.files.paths import paths_in
from videodit.methods.method import Method
from videodit.models.family import Family
from videodit.quant.recipe import LAYER_KEYS

BY_CHECKSUM = "checksum:"
"""What an export's config has before a checksum that stands in the place of a path."""

_COMPONENTS = ("model", "task", "precision", "adapter")
_SHIPPED_NETWORKS = "facebook/dinov2-"
_SHIPPED_JUDGES = ("Qwen/Qwen3-VL-", "HuggingFaceTB/SmolVLM2-")
_OVERRIDABLE_SECTIONS = ("model", "task", "precision", "data", "validation")
_EXECUTION = ("trainer.compile", "trainer.attention", "trainer.sparse_attention")
_TASKS = ("t2v", "i2v", "flf2v", "vace")

_WITHOUT_TRAINING: dict[str, Any] = {
    "callbacks": {},
    "trainer.devices": 1,
    "trainer.num_nodes": 1,
    "trainer.offload_weights": "none",
    "trainer.compile": False,
    "trainer.attention": "auto",
    "trainer.sparse_attention": "auto",
    "trainer.activation_checkpointing": "none",
    "trainer.keep_activations": [],
    "trainer.offload_activations": [],
    "data.batch_size": 1,
    "log.quantization_every": 0,
    "validation.every": 1,
}
_KEPT = ("seed", "init_from", "ema", *_COMPONENTS)
_KEPT_OVER_DEFAULTS = ("data", "validation", "trainer")
_NO_DATA = dict.fromkeys(["train", "weights", "sizes", "root"]) | {"demo_clips": 0}


def serving_config(
    settings: Mapping[str, Any],
    traits: Mapping[str, bool],
    changes: Mapping[str, Any],
    overrides: Sequence[str] = (),
) -> Config:
    """Return a saved config for one device, after `changes` and the user's `overrides`.

    It needs none of the run's method, optimizer, logger, callback or strategy classes. The config
    may be a download, so it makes nothing get imported, and nothing but its base get fetched.
    """
    own = copy.deepcopy(_default_settings()) | {k: settings[k] for k in _KEPT if k in settings}
    for name in _KEPT_OVER_DEFAULTS:
        own[name] |= settings[name]
    data, validation = own["data"], own["validation"]
    if not _is_on_disk(data["train"]):
        data |= _NO_DATA
    if not _is_on_disk(data["val"]):
        data["val"] = None
    network = validation["fid_network"]
    is_known = _is_on_disk(network) or network.startswith(_SHIPPED_NETWORKS)
    if not (is_known and _is_on_disk(validation["fid_statistics"])):
        validation |= {"fid_network": None, "fid_statistics": None}
    if not (_is_on_disk(judge := validation["judge"]) or judge.startswith(_SHIPPED_JUDGES)):
        validation["judge"] = "auto"
    method = {"_target_": f"{__name__}.{SavedMethod.__name__}", "traits": dict(traits)}
    return with_overrides(own, {**_WITHOUT_TRAINING, "method": method, **changes}, overrides)


def with_overrides(
    settings: Mapping[str, Any], changes: Mapping[str, Any], overrides: Sequence[str] = ()
) -> Config:
    """Return a saved config after `changes`, by dotted key, and then the user's `overrides`."""
    changed, given = copy.deepcopy(dict(settings)), _parsed(overrides)
    if given.keys() & {"precision", "precision.weight_only"}:  # they were for the saved precision
        changed["validation"] |= NO_DENSE_STEPS
    for key, value in [*changes.items(), *sorted(given.items(), key=lambda item: "." in item[0])]:
        if key in given and "." not in key:
            if key not in ("precision", "task"):
                raise UserError(f"{key}={value} cannot change for a saved model: remove it")
            family = changed["model"]["family"]  # a user's own family has no configs at hand
            model = [f"model={family}"] if family in shipped_targets("model") else []
            value = composed_settings([*model, f"{key}={value}"])[key]
        *path, leaf = key.split(".")
        section = changed
        for name in path:
            section = section.setdefault(name, {})
            if not isinstance(section, dict):
                raise UserError(
                    f"{key} is not a setting: `videodit train --cfg job` lists them all"
                )
        section[leaf] = copy.deepcopy(value)
    if "damping" in (precision := changed["precision"]):  # only training has it
        precision["damping"] = settings["precision"].get("damping", 0.0)
    if "fused_scales" in precision and "precision.fused_scales" not in given:
        decided = settings["precision"].get("fused_scales", "auto")  # by a run, for its own layers
        is_same = all(precision.get(key) == settings["precision"].get(key) for key in LAYER_KEYS)
        precision["fused_scales"] = decided if is_same or decided is False else "auto"
    for name in _COMPONENTS:
        if given.keys() & {name, f"{name}._target_"}:
            target_class(changed[name], object, name)  # the user has named it
        _check_section(name, changed[name])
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


def without_data(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a saved config that names no files of data. The demo's clip stays."""
    data = settings["data"]
    return {**settings, "data": data | {"val": None} | (_NO_DATA if data.get("train") else {})}


def classes_of(config: Config) -> list[str]:
    """Return the overrides that name those classes of a config which a saved model needs."""
    return [f"{name}._target_={getattr(config, name).target}" for name in _COMPONENTS]


def with_moved_classes(settings: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Return a saved config with the new `_target_` that `overrides` give any moved class."""
    given = [(key_of(text), text.partition("=")[2]) for text in overrides]
    changed = dict(settings)
    for name in _COMPONENTS:
        key, old = f"{name}._target_", str(settings[name].get("_target_"))
        named = {value for each, value in given if each == key}
        moved = sorted(new for new in named if old not in named and has_moved(old, new))
        if len(moved) > 1:
            raise UserError(f"{old} may now be {' or '.join(moved)}: give {key} only one of them")
        if moved:
            changed[name] = settings[name] | {"_target_": moved[0]}
    return changed


def saved_family(section: Mapping[str, Any], need: str) -> Family:
    """Return the family of a saved config. An error begins with `need`, which says what for."""
    _check_section("model", section)
    try:
        family = component(Family)(dict(section))
    except ValidationError as error:
        raise UserError(f"{need}, and {explain_validation(error, ())}") from None
    assert isinstance(family, Family)
    return family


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


@cache
def _default_settings() -> dict[str, Any]:
    return composed_settings([])


def _is_on_disk(value: str | Sequence[str] | None) -> bool:
    places = [value] if isinstance(value, str) else list(value or ())
    return paths_in(places) == places and not any("://" in place for place in places)


def _check_section(name: str, section: Mapping[str, Any]) -> None:
    """Raise UserError if a saved component needs a class or a file that the user must name."""
    check_named_class(name, section)
    for key, value in section.items():
        if str(value).startswith(BY_CHECKSUM):
            fix = f"{name}.{key}=PATH"
            if key == "pretrained":
                kind = f"{section['family']} model of the variant `{section['variant']}`"
                fix = f"model.pretrained=FOLDER_OR_HUB_ID, for that {kind}"
            elif name == "model":
                fix += f", or model.{key}=null to use that of model.pretrained"
            raise UserError(
                f"this model was made with a {name}.{key} ({value}) that is not known on this "
                f"machine: add {fix}"
            )


def _parsed(overrides: Sequence[str]) -> dict[str, Any]:
    if isinstance(overrides, str):
        raise UserError(f"overrides should be a list: use {overrides.split()}")
    for key in map(key_of, overrides):
        is_apart = key in ("adapter._target_", *_EXECUTION)
        if key.partition(".")[0] not in _OVERRIDABLE_SECTIONS and not is_apart:
            sections, others = ", ".join(_OVERRIDABLE_SECTIONS), ", ".join(_EXECUTION)
            raise UserError(f"{key} has no effect here: only keys of {sections} do, and {others}")
    return parse_values(overrides)
