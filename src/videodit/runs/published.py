"""What an export says of itself: only what serving needs, since exports get shared.

A base model on disk is named by a checksum. This machine's cache remembers where that is, so its
exports open here as they are, and ask for `model.pretrained` anywhere else.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from videodit.config.serving import BY_CHECKSUM
from videodit.files.atomic import write_text
from videodit.files.cache import cache_root
from videodit.files.checksums import digest_of
from videodit.files.paths import exists, paths_in
from videodit.runs.inputs import digests_at
from videodit.runs.record import IN_EXPORT, OF_THE_EXPORT, Record
from videodit.sampling import Sampler

_SCORES = ("val/ms_ssim", "val/loss", "val/prompt_match", "val/fid", "val/fd_dinov2")
_FIELDS = (
    *OF_THE_EXPORT, "step", "dense_steps", "run_digest", "method_traits", "base_digests",
    "base_ids", "trained_ids", "held_out",
)  # fmt: skip
_KEYS = {
    "adapter": {"_target_", "rank", "alpha", "targets", "also_train", "base", "rounding"},
    "data": {
        "frames", "height", "width", "fps", "trigger", "buckets", "crop", "window", "synthetic",
        "demo_clips",
    },
    "validation": {*Sampler.model_fields, "seed", "clips", "loss_clips", "timesteps"},
    "trainer": {"max_steps"},
}  # fmt: skip
_IN_THE_HUBS_CACHE = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})")


def published(record: Record) -> Record:
    """Return a record without its run's paths, data, captions and names."""
    own = record.config
    config = {"seed": own["seed"], "model": _with_hub_id(own["model"])}
    config |= {name: own[name] for name in ("task", "precision")}
    config |= {
        name: {key: value for key, value in own[name].items() if key in keys}
        for name, keys in _KEYS.items()
    }
    config["adapter"] |= {key: [] for key in ("merge", "init_from") if key in own["adapter"]}
    for name in ("model", "task", "precision"):
        config[name] = _without_places(config[name])
    scores = record.scores if record.served_step == record.step else {}
    return Record(
        config=config,
        training_keys={},
        data_fingerprint=[],
        scores={key: value for key, value in scores.items() if key in _SCORES},
        **{name: getattr(record, name) for name in _FIELDS},
    )


def write_record(folder: Path, record: Record) -> None:
    """Write an export's `videodit.json`."""
    (folder / IN_EXPORT).write_bytes(published(record).dumps())


def located(record: Record) -> Record:
    """Return a record that has the path of each of its base's parts that is on this machine."""

    def find(value: Any) -> Any:
        if isinstance(value, str) and re.fullmatch(rf"{BY_CHECKSUM}\w+", value):
            with suppress(OSError):
                path = _note_of(value).read_text(encoding="utf-8")
                return path if exists(path) and _name_of(path) == value else value
        return value

    model = {key: find(value) for key, value in record.config["model"].items()}
    return replace(record, config=record.config | {"model": model})


def is_gone(value: object) -> bool:
    """Return whether a saved setting names a file or folder that is not on this machine."""
    return str(value).startswith(BY_CHECKSUM) or (bool(paths_in(value)) and not exists(str(value)))


def _with_hub_id(model: Mapping[str, Any]) -> Mapping[str, Any]:
    """Name a base by its Hub id and commit, if it was given as a folder of the Hub's cache."""
    if "revision" in model and (found := _IN_THE_HUBS_CACHE.fullmatch(model["pretrained"] or "")):
        return {**model, "pretrained": f"{found[1]}/{found[2]}", "revision": found[3]}
    return model


def _without_places(value: Any) -> Any:
    """Return nested settings with a checksum in the place of each path and URL."""
    if isinstance(value, Mapping):
        return {key: _without_places(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_places, value))
    if not isinstance(value, str) or not (value.startswith(("/", "~/")) or "://" in value):
        return value
    name = _name_of(value)
    with suppress(OSError):  # without the note, the export asks for the path here too
        if exists(value):
            write_text(_note_of(name), value)
    return name


def _name_of(path: str) -> str:
    places = (path, f"{path}/export")  # a run stands for its export
    return BY_CHECKSUM + digest_of([sorted(digests_at("model", each).values()) for each in places])


def _note_of(name: str) -> Path:
    return cache_root() / "bases" / name.removeprefix(BY_CHECKSUM)
