"""Reading choices, experiments, variants and recipes, as people type them."""

import copy
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf._utils import get_yaml_loader

from videodit.config.sections import EarlySections
from videodit.config.targets import CONFIG_DIR, groups, shipped_targets
from videodit.config.text_keys import is_unambiguous, text_kind
from videodit.core.errors import UserError, first_line
from videodit.core.limits import MAX_SETTINGS_BYTES
from videodit.core.spec import merged, nest
from videodit.files.text import read_text

GLOBAL = "_global_"
"""The package of a file whose keys start at the top of the config, as an experiment's do."""
_MOST_VALUES = 10_000
_PACKAGE = re.compile(r"^[ \t]*#\s*@package\s+(\S+)", re.M)
_CODE_FENCE = re.compile(r"^[ \t]*```.*", re.M)
_TABS_BESIDE_VALUES = re.compile(r"^[ \t]+(-[ \t]+)?|(?<=[:,])[ \t]+|\t+ *(?=#|$)", re.M)


def yaml_files(folder: Path) -> dict[str, Path]:
    """Return a folder's `.yaml` and `.yml` files, in capitals too, by their names."""
    files = sorted(folder.iterdir()) if folder.is_dir() else []
    return {file.stem: file for file in files if file.suffix.lower() in (".yaml", ".yml")}


def choice_file(folder: Path, config_path: str) -> Path | None:
    """Return the file of a choice such as `precision/bf16`, if the folder has it.

    An experiment may also lie in a user's folder itself, as a run's `config.yaml` does.
    """
    path = folder / re.sub(r"\.ya?ml$", "", config_path, flags=re.I)
    is_loose = path.parent == folder / "experiment" and folder != CONFIG_DIR
    return ((yaml_files(folder) if is_loose else {}) | yaml_files(path.parent)).get(path.name)


def read_yaml(file: Path, package: str = GLOBAL) -> dict[str, Any]:
    """Return a file's settings, with each text as it is spelled. `package` is their section."""
    return copy.deepcopy(_parsed(file, read_text(file, MAX_SETTINGS_BYTES), package))


@lru_cache(maxsize=256)
def _parsed(file: Path, text: str, package: str) -> dict[str, Any]:
    text = _CODE_FENCE.sub("", text.replace("\xa0", " "))
    if (tab := re.search(r"^ *\t[ \t]*[^\s#]", text, re.M)) and re.search(r"^ +[^\s#]", text, re.M):
        line = text.count("\n", 0, tab.start()) + 1
        raise UserError(f"{file}, line {line}, is indented by a tab, unlike others: use spaces")
    text = _TABS_BESIDE_VALUES.sub(lambda blanks: blanks[0].expandtabs(4), text)
    try:
        loader = get_yaml_loader()(text)
        root = loader.get_single_node()
        prefix = "" if package == GLOBAL else package.removeprefix(f"{GLOBAL}.")
        for count, (key, node) in enumerate(_nodes(root, prefix)):
            if count > _MOST_VALUES:
                raise UserError(f"{file} holds over {_MOST_VALUES:,} values: shorten it")
            _keep_text(file, key, node)
        content = (root and loader.construct_document(root)) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{file}{_cause(error, text)}") from None
    except RecursionError:
        raise UserError(f"{file} is nested too deeply, or holds itself: flatten it") from None
    if not isinstance(content, dict):
        raise UserError(f"{file} should hold lines of `key: value`, with a space after the colon")
    settings: dict[str, Any] = {}
    for key, value in content.items():
        settings = merged(settings, nest(str(key), value))  # as `optim.lr: 1e-4`
    return settings


def read_choice(file: Path, group: str) -> tuple[dict[str, Any], str | None]:
    """Return the content of one of a group's files for Hydra, and its `@package` if it has one."""
    header = _PACKAGE.search(read_text(file, MAX_SETTINGS_BYTES))
    package = header[1] if header else GLOBAL if group == "experiment" else None
    content = read_yaml(file, package or group)
    if package != GLOBAL:
        return content, package
    if not content:
        raise UserError(f"{file} holds no settings: add some, or leave it out")
    defaults = content.pop("defaults", None) or []
    if not isinstance(defaults, list):
        raise UserError(f"{file}: `defaults` is a list, so start each of its lines with `- `")
    top = read_yaml(CONFIG_DIR / "train.yaml")
    chosen = {}
    for name in [name for name in content if name in groups() or isinstance(top.get(name), dict)]:
        if content[name] is None:  # a section whose lines have all been commented out
            del content[name]
        elif name in groups() and isinstance(content[name], str):  # as `precision: nvfp4_qat`
            chosen[name] = content.pop(name)
        elif not isinstance(content[name], dict):
            raise UserError(f"{file}: `{name}` is a section, so put lines of `key: value` under it")
        elif not defaults:  # a run's config.yaml has only the classes of its choices
            by_target = {target: choice for choice, target in shipped_targets(name).items()}
            chosen[name] = by_target.get(str(content[name].get("_target_")))
    overrides = [{f"override /{name}": choice} for name, choice in chosen.items() if choice]
    return content | {"defaults": [*defaults, *overrides]}, package


def _nodes(node: yaml.Node | None, key: str) -> Iterator[tuple[str, yaml.Node]]:
    """Yield each node with its dotted key. The items of a list have the list's key."""
    if node is None:
        return
    yield key, node
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _nodes(item, key)
    elif isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            yield from _nodes(value, "" if key == "when" else f"{key}.{name.value}".lstrip("."))


def _keep_text(file: Path, key: str, node: yaml.Node) -> None:
    """Have a scalar read as a string, if its key takes text."""
    if not isinstance(node, yaml.ScalarNode) or node.style or node.tag.endswith(":null"):
        return
    if file.is_relative_to(CONFIG_DIR) and key.partition(".")[0] not in EarlySections.model_fields:
        return  # the other sections' types import torch, which every command would then wait for
    if is_unambiguous(node.value) or not text_kind(key):
        return
    if node.value[0] + node.value[-1] in ("\u201c\u201d", "\u2018\u2019"):
        raise UserError(f'{file}: {key} is in curly quotes, which YAML keeps: use "straight" ones')
    node.tag = "tag:yaml.org,2002:str"


def _cause(error: yaml.YAMLError, text: str) -> str:
    """Return where a file stops being YAML, why, and the likely fix."""
    if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
        return f" is not YAML ({first_line(error)}): remove that character"
    lines, mark = text.split("\n"), error.problem_mark
    if error.context_mark and "block" not in str(error.context):  # it began on an earlier line
        mark = error.problem_mark if "duplicate" in str(error.problem) else error.context_mark
    line = lines[mark.line].strip()
    fix = "check its indentation and brackets, and leave a space after each key's colon"
    if "duplicate" in str(error.problem):
        fix = "keep one of the two"
    elif "single document" in str(error.context):
        fix = "remove the `---` between the parts"
    elif re.search(r":\s+([^'\"{\[].*:(\s|$)|[@%*`]|\[.*\]\s*\w|\".*\\)", line):
        fix = "put the value in 'single quotes'"
    return f", line {mark.line + 1}, is not YAML ({error.problem}) at `{line[:80]}`: {fix}"
