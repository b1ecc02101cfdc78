"""A run keeps its settings: where a default has changed since it began, its record decides."""

import itertools
import json
import re
import shlex
from collections.abc import Collection, Mapping
from typing import Any

from videodit.config.compose import checked
from videodit.config.identity import BATCH, LENGTH, training_keys
from videodit.config.overrides import key_of, quoted_text
from videodit.config.specs import Config
from videodit.core.errors import UserError
from videodit.core.spec import flatten, merged, nest
from videodit.files.paths import paths_in
from videodit.files.store import Store
from videodit.methods.method import TEACHER
from videodit.runs.record import Record


def command(config: Config, *changes: str, without: Collection[str] = ()) -> str:
    """Return the command of this config with `changes`, and without its overrides of some keys."""
    gone = {*map(key_of, changes), *without}
    kept = [text for text in config.overrides if key_of(text) not in gone]
    return shlex.join(["videodit", "train", *kept, *changes])


def as_override(key: str, value: Any) -> str:
    """Return a stored setting as it is typed on the command line."""

    def typed(value: Any) -> str:
        if isinstance(value, list):
            return f"[{','.join(map(typed, value))}]"
        if isinstance(value, dict):
            return f"{{{','.join(f'{name}:{typed(each)}' for name, each in value.items())}}}"
        if isinstance(value, str):
            is_plain = re.fullmatch(r"(?i)(?!(null|true|false|inf|nan)$)[a-z/][\w/.-]*", value)
            return value if is_plain else quoted_text(value)
        return json.dumps(value)

    return f"{key}={typed(value)}"


def new_run(config: Config, run: Store, weights: Store | None) -> str:
    """Return the command for a new run of this config, which starts from any `weights`.

    It goes in `run` if that is empty, and else beside it.
    """
    others = (run.parent / f"{run.name}-{number}" for number in itertools.count(2))
    folder = next(each for each in itertools.chain([run], others) if not _holds_a_run(each))
    changes = [f"run.dir={folder}"]
    if weights is None:
        return command(config, *changes, without=["resume"])
    changes.append(f"init_from={weights}")
    adapter = config.adapter.model_dump(mode="json")  # the weights hold its files already
    changes += [f"adapter.{key}=[]" for key in ("merge", "init_from") if adapter.get(key)]
    if TEACHER in config.method.roles():  # which would otherwise start from the student's weights
        teacher = config.role(TEACHER)
        changes.append(f"roles.{TEACHER}.init_from={teacher.init_from or 'model'}")
        if files := teacher.adapter.model_dump(mode="json")["merge"]:
            changes.append(as_override(f"roles.{TEACHER}.adapter.merge", files))
    return command(config, *changes, without=["resume"])


def _holds_a_run(folder: Store) -> bool:
    return any(not name.startswith(".") for name in folder.names())


_HOW_IT_RUNS = ("strategy", "logger", "callbacks")


def given_keys(config: Config, record: Record | None) -> list[str]:
    """Return `Record.given`: the keys that the user has set, and each `group=choice`.

    A training key counts only if every launch has set it, so spelling out a default once is free.
    """
    if record is None:
        return sorted(config.given | _choices(config))
    keys = training_keys(config)
    added = {
        new for new in config.given - {*record.given} if any(_is_given(k, [new]) for k in keys)
    }
    return sorted((config.given - added) | (recorded_choices(record) or _choices(config)))


def recorded_choices(record: Record) -> set[str]:
    """Return each `group=choice` of the run's command, if it is known."""
    return {entry for entry in record.given if "=" in entry}


def differing_keys(config: Config, was: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return the keys whose values differ, but for any that a user's class has gained since."""
    new = {key for key in now.keys() - was.keys() if not key.startswith(("roles.", "optim."))}
    gained = {key for key in new if config.choices and not _is_given(key, config.given)}
    return sorted(key for key in {*was, *now} - gained if was.get(key) != now.get(key))


def kept_settings(config: Config, record: Record) -> dict[str, Any]:
    """Return the record's value of each setting that differs, and that the user has never set.

    Under other choices, such as another experiment, any difference may be the user's doing. A
    record may come from a download, so it decides no class and no location.
    """
    is_known = config.choices and record.given  # neither is, for a config that was not composed
    if not is_known or recorded_choices(record) not in (set(), _choices(config)):
        return {}
    was, now = flatten(record.config), flatten(config.model_dump(mode="json"))
    lasting = {key for key in now if key.startswith("validation.") or key == "data.allow_stale"}
    lasting |= training_keys(config).keys()
    lasting -= {BATCH}  # `kept_batch_size` has that
    if config.trainer.epochs or was["trainer.epochs"]:
        lasting -= {LENGTH}
    return {
        key: was[key]
        for key in sorted(lasting & was.keys())
        if was[key] != now[key]
        and not (key in config.given or _is_given(key, record.given))
        and not (key.endswith("_target_") or paths_in(was[key]) or "://" in str(was[key]))
    }


def with_settings(config: Config, kept: Mapping[str, Any], run: object) -> Config:
    """Return the config with the settings that the run in the folder `run` keeps."""
    if kept.get(key := "model.cross_timestep") is True:
        raise UserError(
            f"this run has trained with {key}=true, which is not Lightricks' forward pass. "
            f"To train the right one, set a new run.dir. To continue this run:\n"
            f"  {command(config, f'{key}=true', f'run.dir={run}')}"
        )
    settings = config.model_dump(mode="json")
    sounding = config.model.with_sound(True).model_dump(mode="json")
    by_sound = {f"model.{name}" for name in sounding if sounding[name] != settings["model"][name]}
    if not (kept := {key: kept[key] for key in kept if key not in by_sound}):  # the data decides
        return config
    for key, value in kept.items():
        settings = merged(settings, nest(key, value))
    origins = {name: getattr(config, name) for name, f in Config.model_fields.items() if f.exclude}
    try:
        return checked(settings | origins)
    except UserError as error:
        listed = " ".join(as_override(*each) for each in kept.items())
        raise UserError(f"{error}\nThe run in {run} began with {listed}") from None


def _is_given(key: str, given: Collection[str]) -> bool:
    """Return whether a key was set, by itself or with a role's section that holds it."""
    return key in given or any(key.startswith(f"{each}.") for each in given if "." in each)


def _choices(config: Config) -> set[str]:
    return {f"{group}={n}" for group, n in config.choices.items() if group not in _HOW_IT_RUNS}
