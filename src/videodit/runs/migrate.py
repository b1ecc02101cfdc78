"""Bringing the records and files of earlier releases up to today's format.

A record may come from a download, so nothing that it names is imported.
"""

import copy
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from videodit.config.identity import LENGTH, keys_of, run_digest
from videodit.core.chunks import LazyChunk, lazily
from videodit.core.errors import UserError, redact_urls
from videodit.core.spec import flatten, merged
from videodit.files import paths
from videodit.files.store import Store
from videodit.lora.files import DIFFERENCE

_RELEASED = (4, 6)

# Each row is a section, a key or class that tells which of its kinds is meant, and the values that
# give the behaviour of the releases that lacked those settings.
_ADDED: list[tuple[str, str | None, dict[str, Any]]] = [
    ("", None, {"optimized_metric": None}),
    ("model", "cross_timestep", {"vae": None, "audio_vae": None}),
    (
        "method",
        "teacher_weight",
        {
            "preservation_weight": 0.0,
            "preservation_prompts": ["", "a person", "an animal", "a landscape", "a street"],
            "guidance": 1.0,
            "guidance_schedule": "constant",
        },
    ),
    ("precision", "edge_precision", {"fp8_layers": None}),
    ("precision", "activation_scale", {"fused_scales": False}),
    ("precision", "videodit.quant.Int8QAT", {"rotate": False, "kernel": "auto"}),
    ("optim", None, {"fixed_codes": "auto", "relative_lr": 1e-3}),
    ("validation", None, {"keep_best": "auto"}),
    ("adapter", "also_train", {"rounding": "auto"}),
    ("model", "train_experts", {"sparsity": 0.0, "sparsity_ramp": "auto", "sparse_gate": False}),
    ("trainer", None, {"sparse_attention": "auto"}),
    ("validation", None, {"preview_share": None, "decoding": "auto", "judge": "auto"}),
    ("data", None, {"batch_tokens": None}),
    ("log", None, {"footage": False}),
    ("trainer", None, {"epochs": None}),
    ("data", None, {"sizes": None, "trigger": None, "default_caption": None}),
    ("data", None, {"buckets": {"auto": False}, "offload_text_encoder": False}),
    ("data", None, {"hold_out": 0, "overlap": False, "allow_stale": True}),
    ("validation", None, {"dense_first_steps": 0, "dense_last_steps": 0, "every_prompt": False}),
    ("validation", None, {"paired": True}),  # it is how a model is sampled, so theirs pair too
]

# These releases did not record what the user had set. Any value counts as set, but for the earlier
# defaults of the settings whose default has changed since.
_EARLIER_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "model.audio": (True, False),  # as `auto` was recorded
    "model.cross_timestep": (True,),
    "method.negative_prompt": ("",),
    "method.preservation_weight": (0.0,),
    "method.guidance": (1.0,),
    "precision.rotate": (False,),
    "precision.fused_scales": (False,),
    "adapter.also_train": (None,),
    "data.buckets.auto": (False,),
    "data.allow_empty_captions": (False,),
    "data.demo_clips": (1,),
    "data.window": ("start",),
    "validation.solver": ("euler",),
    "validation.shift": ("tokens",),
    "validation.negative_prompt": ("",),
}


def migrate(stored: dict[str, Any], location: str) -> dict[str, Any]:
    """Return a record of format 4 or 6, stored at `location`, as a whole one of format 7."""
    if (version := stored["format_version"]) not in _RELEASED:
        raise UserError(
            f"{location} has format version {version}, which no release of videodit wrote: open "
            "it with the commit that made it, and give its diffusers export as model.transformer"
        )
    record = redact_urls(stored)
    config = record["config"]
    given = [
        key
        for key, value in flatten(config).items()
        if value not in _EARLIER_DEFAULTS.get(re.sub(r"^roles\.\w+\.", "", key), ())
    ]
    config = _completed(config)
    if record.get("calibration"):  # it trained every weight, and exported its last step
        config["optim"]["fixed_codes"] = config["validation"]["keep_best"] = False
    if "rounding" in config["adapter"] and "activation_scale" in config["precision"]:
        config["adapter"]["rounding"] = "merged"
    if config["data"]["train"] or config["data"]["synthetic"]:
        config["data"]["demo_clips"] = 0
    for role in config["roles"].values():  # a section with a `_target_` is a whole one
        whole = {k: v for k, v in role.items() if isinstance(v, dict) and "_target_" in v}
        role |= {name: section for name, section in _completed(whole).items() if name in whole}

    if version == 4:
        record |= {"code": {}, "stopped_by": None, "calibration": {}, "inputs": {}, "files": {}}
        record["folder"] = config["run"]["dir"] or _default_folder(config, Path(location))
    if not record.get("method_traits"):  # a user's own is taken for the one that it is like
        method = config["method"]
        record["method_traits"] = {
            "needs_videos": method.get("rollout", "data") == "data",
            "shortens_sampling": "rollout" in method or config["validation"]["solver"] == "renoise",
        }
        if method.get("teacher_weight") == 1:
            record["method_traits"]["takes_teacher_samples"] = True

    keys, digest = {}, ""
    if record["training_keys"]:  # an export of a pretrained model has none
        keys = keys_of(config, record["training_keys"]["data.global_batch_size"])
        lasting = {key: value for key, value in keys.items() if key != LENGTH}
        digest = run_digest(lasting, record["data_fingerprint"])
    return record | {
        "format_version": 7,
        "config": config,
        "training_keys": keys,
        "run_digest": digest,
        "given": sorted(given),
        "base_ids": {},
        "held_out": {},
        "format": "comfyui" if record.get("layout") == "comfyui" else "",
        "branches": {},
        "folds": {},
        "has_ids": False,
        "trained_ids": {expert: [digest] for expert in record["models"] if digest},
        "calibration": {
            key: value
            for key, value in record["calibration"].items()
            if key not in ("source", "lora")
        },
    }


def unlisted_files(export: Store, experts: Iterable[str]) -> list[str]:
    """Return the experts' files in an export of format 4, whose record lists none."""
    return [f"{expert}/{name}" for expert in experts for name in (export / expert).names()]


def with_differences_of_rest(
    factors: dict[str, Tensor],
    read_rest: Callable[[], dict[str, Tensor]],
    read_base: Callable[[], Iterable[LazyChunk]],
) -> dict[str, Tensor]:
    """Complete the file of a LoRA beside which whole weights trained. Return nothing if none can.

    Before format 7, only a kept adapter had those weights, and in a file of their own.
    """
    if any(name.endswith(DIFFERENCE) for name in factors):
        return factors
    if not (rest := read_rest()):
        return {}
    base = lazily(read_base())
    return factors | {name + DIFFERENCE: t - base[name]().float() for name, t in rest.items()}


def _completed(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with each one that has been added since they were stored."""
    for name, sign, added in copy.deepcopy(_ADDED):
        section = settings.get(name, {}) if name else settings
        if section and (sign is None or sign in section or sign == section.get("_target_")):
            section = section | merged(added, section)
            settings = settings | {name: section} if name else section
    return settings


def _default_folder(config: dict[str, Any], file: Path) -> str | None:
    """Return where a default folder was made, which format 4 does not say.

    If the project has moved, the end of a recorded path is found again in its new place.
    """
    run = next((each for each in file.parents if each.parent.name == "runs"), None)
    if run is None or not run.is_absolute():
        return None
    project = run.parent.parent
    for path in map(Path, paths.paths_in(config)):
        for old in reversed(path.parents):
            then = old / run.relative_to(project)
            # Otherwise the run was made here, on other files of that name which are still there.
            is_elsewhere = not paths.exists(str(path)) or paths.exists(str(then))
            first = path.relative_to(old).parts[0]
            if is_elsewhere and first != "runs" and paths.exists(str(project / first)):
                return str(then)
    return str(run)
