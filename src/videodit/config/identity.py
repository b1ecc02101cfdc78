"""What makes two configs the same run: the keys that affect training, and no others."""

import hashlib
import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from videodit.config.default_folder import default_folder
from videodit.config.roles import SECTIONS
from videodit.config.specs import Config
from videodit.config.validation import NO_DENSE_STEPS
from videodit.core.nesting import flatten
from videodit.core.paths import paths_in, with_paths
from videodit.lora import NoAdapter
from videodit.parallel.strategy import DistributedStrategy
from videodit.sampling.sampler import Sampler

# These change how fast the same batches arrive, or what validation looks at.
_NOT_TRAINING_DATA = {
    "val", "batch_size", "num_workers", "keep_encoded", "max_skip_share", "offload_text_encoder",
}  # fmt: skip


def training_keys(config: Config) -> dict[str, Any]:
    """Return the settings that affect training, by dotted key."""
    data = config.data.model_dump(mode="json", exclude=_NOT_TRAINING_DATA, exclude_defaults=True)
    return flatten(
        {
            "seed": config.seed,
            "model": config.model.identity(),
            "task": config.task.identity(),
            "method": config.method.identity(),
            "precision": config.precision.identity(),
            "data": data | {"global_batch_size": config.global_batch_size},
            "optim": config.optim.identity(),
            "trainer": {"max_steps": config.trainer.max_steps},
            "ema": config.ema.model_dump(exclude_defaults=True),
        }
        | ({} if config.adapter == NoAdapter() else {"adapter": config.adapter.identity()})
        | ({"init_from": config.init_from} if config.init_from else {})
        | {"roles": {name: _role_keys(config, name) for name in config.roles}}
    )


def changed_keys(before: Mapping[str, Any], config: Config) -> list[str]:
    """Return the training keys in which a config differs from earlier ones, but for its length."""
    now = training_keys(config)
    keys = (before.keys() | now.keys()) - {"trainer.max_steps"}
    return sorted(key for key in keys if before.get(key) != now.get(key))


def teacher_sampler(validation: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of a `validation` section that decide a teacher's samples of prompts."""
    fields = Sampler.model_fields
    keys = [key for key in fields if key not in (*NO_DENSE_STEPS, "tiled_decoding")]
    return {f"validation.{key}": validation.get(key, fields[key].default) for key in keys}


def _role_keys(config: Config, name: str) -> dict[str, Any]:
    """Return the sections of a role that the user has changed."""
    own, given = config.role(name), config.roles[name]
    sections = {key: getattr(own, key).identity() for key in given.changed(*SECTIONS)}
    return sections | given.model_dump(include={"init_from"}, exclude_none=True)


def run_dir(config: Config) -> Path | str:
    """Return `run.dir`, or else a folder that the same command will find again."""
    if config.run.dir is not None:
        return config.run.dir
    return default_folder(partial(default_name, config), paths_in(training_keys(config)))


def default_name(config: Config, move: Callable[[str], str]) -> str:
    """Return the name of a config's default folder, had each of its paths been moved so."""
    # A command keeps its folder when one of its defaults changes.
    keys = with_paths(training_keys(config.with_earlier_defaults(config.earlier_defaults)), move)
    if config.data.global_batch_size is None and isinstance(config.strategy, DistributedStrategy):
        # Or a restart on another number of devices would begin a new run, and say nothing.
        keys["data.global_batch_size"] = f"{config.data.batch_size} for each rank"
    if config.trainer.epochs:  # the steps are not known until the data has been counted
        keys["trainer.max_steps"] = f"{config.trainer.epochs:g} epochs"
    digest = hashlib.sha256(json.dumps(keys, sort_keys=True).encode()).hexdigest()
    return f"{config.model.family}-{config.model.variant}-{config.precision.label}-{digest[:8]}"
