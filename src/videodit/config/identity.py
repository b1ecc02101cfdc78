"""What makes two configs the same run: the keys that affect training, and no others."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from videodit.config.specs import Config
from videodit.config.targets import has_moved
from videodit.config.validation import NO_DENSE_STEPS
from videodit.core.errors import redact_urls
from videodit.core.spec import flatten
from videodit.files.checksums import digest_of
from videodit.parallel.strategy import DistributedStrategy
from videodit.sampling import Sampler

LENGTH, BATCH = "trainer.max_steps", "data.global_batch_size"
_TRAINING = re.compile(
    r"seed|init_from|trainer\.max_steps"
    r"|(model|task|method|precision|adapter|data|optim|ema|roles)\..*"
)
# These change how fast the same steps are taken, or what validation looks at.
_NOT_TRAINING = re.compile(
    r"data\.(val|batch_size|num_workers|keep_encoded|max_skip_share|offload_text_encoder)"
    r"|data\.allow_stale|(roles\.\w+\.)?precision\.\w*kernel"
)


def training_keys(config: Config) -> dict[str, Any]:
    """Return every setting that affects training, by dotted key."""
    return keys_of(config.model_dump(mode="json"), config.global_batch_size)


def keys_of(settings: Mapping[str, Any], global_batch_size: int | str) -> dict[str, Any]:
    """Return the `training_keys` of stored settings, without importing a class that they name."""
    keys = {
        key: value
        for key, value in flatten(settings).items()
        if _TRAINING.fullmatch(key) and not _NOT_TRAINING.fullmatch(key)
    }
    for key, value in keys.items():  # a role's settings are stored as typed, so 1 may mean 1.0
        if type(value) is int and isinstance(keys.get(key.split(".", 2)[-1]), float):
            keys[key] = float(value)
    return redact_urls(keys) | {BATCH: global_batch_size}


def run_digest(keys: Mapping[str, Any], data_fingerprint: Sequence[str]) -> str:
    """Name a run by its training keys and its data, in a way that reveals neither."""
    return digest_of(json.dumps(keys, sort_keys=True), data_fingerprint)


def changed_keys(before: Mapping[str, Any], config: Config) -> list[str]:
    """Return the training keys in which a config differs from earlier ones, but for its length."""
    now = training_keys(config)
    keys = (before.keys() | (now.keys() & config.given)) - {LENGTH}
    return sorted(key for key in keys if differs(key, before.get(key), now.get(key)))


def differs(key: str, was: object, now: object) -> bool:
    """Return whether a setting has changed. A class that has moved to another module has not."""
    return was != now and not (key.endswith("_target_") and has_moved(str(was), str(now)))


def teacher_sampler(validation: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of a `validation` section that decide a teacher's samples of prompts."""
    unused = (*NO_DENSE_STEPS, "tiled_decoding", "decoding", "paired")
    keys = [key for key in Sampler.model_fields if key not in unused]
    return {f"validation.{key}": validation[key] for key in keys}


def folder_keys(config: Config) -> dict[str, Any]:
    """Return what tells default folders apart: the training keys, as a command knows them."""
    # Or a restart on another number of devices would begin a new run, and say nothing.
    is_open = not config.data.global_batch_size and isinstance(config.strategy, DistributedStrategy)
    return folder_keys_of(config.model_dump(mode="json"), config.global_batch_size, is_open)


def folder_keys_of(settings: Mapping[str, Any], batch: int, per_rank: bool) -> dict[str, Any]:
    """Return the `folder_keys` of stored settings. With `per_rank`, the devices set the batch."""
    keys = keys_of(
        settings, f"{settings['data']['batch_size']} for each rank" if per_rank else batch
    )
    if epochs := settings["trainer"]["epochs"]:  # the steps are not known until the data is counted
        keys[LENGTH] = f"{epochs:g} epochs"
    return keys


def default_name(config: Config) -> str:
    """Return the name of a new default folder for this config."""
    digest = hashlib.sha256(json.dumps(folder_keys(config), sort_keys=True).encode()).hexdigest()
    return f"{config.model.family}-{config.model.variant}-{config.precision.label}-{digest[:8]}"
