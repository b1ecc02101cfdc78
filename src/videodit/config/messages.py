"""Hydra's and pydantic's complaints, reworded to name the key and the fix."""

import difflib
import re
from collections.abc import Callable, Iterable

from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf.errors import GrammarParseError, InterpolationResolutionError
from pydantic import ValidationError

from videodit.core.errors import first_line
from videodit.core.imports import install_hint

_UNKNOWN_KEY = re.compile(r"Could not override '([^']+)'")
_PLUGIN_EXTRAS = {
    "hydra/launcher=submitit_local": "submitit",
    "hydra/launcher=submitit_slurm": "submitit",
    "hydra/sweeper=optuna": "optuna",
}
_LIGHTNING_ARGUMENTS = {
    "trainer.accumulate_grad_batches": "data.global_batch_size",
    "trainer.check_val_every_n_epoch": "validation.every",
    "trainer.default_root_dir": "run.dir",
    "trainer.gradient_clip_val": "optim.max_grad_norm",
    "trainer.limit_val_batches": "validation.clips",
    "trainer.log_every_n_steps": "log.every",
    "trainer.max_epochs": "trainer.epochs",
    "trainer.max_time": "Lightning's Timer among the callbacks",
    "trainer.plugins": "videodit.VideoModule in a Trainer of your own",
    "trainer.precision": "precision=bf16, or precision.compute_dtype",
    "trainer.profiler": "profile.steps",
    "trainer.strategy": "strategy=ddp, fsdp, hsdp or deepspeed",
    "trainer.val_check_interval": "validation.every",
    "validation.prompts": "data.val=FILE, with a prompt on each line",
    "data.trigger_word": "data.trigger",
}
_REMOVED_EXPERIMENTS = {
    "experiment/wan_t2v_1_3b_lora": (
        "lora_wan_1_3b",
        "model.variant=t2v-1.3b data.caption_dropout=0.1",
    ),
    "experiment/ltx2_19b_lora": (
        "lora_ltx2",
        "model=ltx2 model.variant=19b trainer.max_steps=2000",
    ),
}
"""The successor of each, and the overrides of its own that its runs need to go on."""


def explain_composition(
    error: Exception,
    known_keys: Callable[[], Iterable[str]] = list,
    choices_with: Callable[[str], list[str]] = lambda key: [],
) -> str:
    """Return the message for an error of Hydra's or OmegaConf's.

    The two functions compose more configs, so they are called only for an unknown key.
    """
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, choice = error.missing_cfg_file.rpartition("/")
        if removed := _REMOVED_EXPERIMENTS.get(error.missing_cfg_file):
            return (
                f"experiment={choice} is gone: use experiment={removed[0]}. To go on with a run of "
                f"it, type in its place: {removed[1]} adapter=lora strategy=fsdp "
                "data.global_batch_size=8"
            )
        if extra := _PLUGIN_EXTRAS.get(f"{group}={choice}"):
            return f"{group}={choice} needs a Hydra plugin: {install_hint(extra)}"
        if group == "hydra/launcher":
            return unsupported_launcher(choice)
        if group.startswith("hydra/") and error.options:
            others = ", ".join(error.options)
            return f"{group}={choice} is not installed: install its plugin, or use one of {others}"
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).partition("/")
        return f"{group}={choice} does not exist: use one of {', '.join(error.options)}"
    if isinstance(error, OverrideParseException):
        return f"cannot read {error.override!r}: write key=value, and quote unusual characters"
    if unknown := _UNKNOWN_KEY.search(str(error)):
        if choices := choices_with(unknown[1]):
            return f"{unknown[1]} is a setting only under {' or '.join(choices)}: choose one"
        return _unknown_key(unknown[1], known_keys())
    if isinstance(error, InterpolationResolutionError | GrammarParseError):
        return (
            f"{error.full_key}: ${{...}} refers to another setting ({first_line(error)}): check "
            "its name, or write \\${ for the characters themselves"
        )
    if "Ambiguous value" in str(error):
        override = str(error).partition("\n")[0].partition("argument ")[2]
        return f"{override} has several values: give one, write a list as [a,b], or add -m to sweep"
    return first_line(error)


def explain_validation(error: ValidationError, known_keys: Iterable[str]) -> str:
    """Return a line for each key that pydantic refused."""
    lines: dict[str, str] = {}
    for problem in error.errors():
        # A union reports each of its types, as a last part of the location.
        parts = map(str, problem["loc"])
        key = ".".join(p for p in parts if p.removeprefix("constrained-") not in ("int", "float"))
        value, reason = problem["input"], problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            lines[key] = _unknown_key(key, set(known_keys) - {key})
        elif problem["type"] == "missing":
            lines[key] = f"{key} is missing: give it a value"
        elif not isinstance(value, dict):
            lines[key] = f"{key}={value} {reason.replace('Input should', 'should')}"
        else:
            lines[key] = reason if not key or reason.startswith(key) else f"{key}: {reason}"
    return "\n".join(lines.values())


def _unknown_key(key: str, known_keys: Iterable[str]) -> str:
    """Return the message for a key that does not exist, with the nearest one that does."""
    if fix := _LIGHTNING_ARGUMENTS.get(key):
        return f"{key} is an argument of Lightning's Trainer, and not a setting: use {fix}"
    known = list(known_keys)
    close = [k for k in known if k.endswith(f".{key}")] or difflib.get_close_matches(key, known, 1)
    fix = f"did you mean {close[0]}?" if close else "`videodit train --cfg job` lists them all"
    return f"{key} is not a setting: {fix}"


def unsupported_launcher(name: str) -> str:
    return f"hydra/launcher={name} is not supported: use basic, submitit_slurm, submitit_local"
