"""The commands that a refused launch prints, each of which runs as it stands."""

import itertools
import json
import re
import shlex
from collections.abc import Collection
from typing import Any

from videodit.config.overrides import key_of, quoted_text
from videodit.config.specs import Config
from videodit.methods.method import TEACHER
from videodit.runs.store import Store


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
