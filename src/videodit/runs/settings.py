"""A run keeps its settings, and its default folder is found by them.

Where a default has changed since a run began, its record decides.

A new folder is named by a digest of its settings. Defaults change and projects move, so a run that
has begun is found by its record.
"""

import glob
import itertools
import json
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from videodit.assembly import meta_model
from videodit.config.compose import checked
from videodit.config.identity import (
    BATCH,
    LENGTH,
    default_name,
    differs,
    folder_keys,
    folder_keys_of,
    training_keys,
)
from videodit.config.overrides import key_of, quoted_text
from videodit.config.own_code import code_digests
from videodit.config.specs import Config
from videodit.core.console import console
from videodit.core.errors import UserError
from videodit.core.shapes import ClipShape
from videodit.core.spec import flatten, merged, nest
from videodit.data.open import as_opened, has_kind, has_sound, places_in_an_epoch, sampled_sources
from videodit.data.source import Source
from videodit.files import paths
from videodit.files.store import Store
from videodit.methods.method import TEACHER
from videodit.models.blocks.wrap import can_compile_for_gpu
from videodit.quant.conversions import for_calibration
from videodit.runs.folder import RunFolder
from videodit.runs.inputs import moved
from videodit.runs.record import Record
from videodit.runs.weights import find_reader

_HOW_IT_RUNS = ("strategy", "logger", "callbacks")
_STEPS_TO_REPAY_A_GRAPH = 200
"""A minute of compiling, over an eighth of a step of 2.5 seconds."""


# The settings that a run keeps


def given_keys(config: Config, record: Record | None) -> list[str]:
    """Return `Record.given`: the keys that the user has set, and each `group=choice`.

    A training key counts only if every launch has set it, so spelling out a default once is free.
    """
    if record is None:
        return sorted(config.given | _choices(config))
    keys = training_keys(config)
    added = {new for new in config.given - {*record.given} if any(is_given(k, [new]) for k in keys)}
    return sorted((config.given - added) | (_recorded_choices(record) or _choices(config)))


def differing_keys(config: Config, was: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return the keys whose values differ, but for any that a user's class has gained since."""
    new = {key for key in now.keys() - was.keys() if not key.startswith(("roles.", "optim."))}
    gained = {key for key in new if config.choices and not is_given(key, config.given)}
    return sorted(key for key in {*was, *now} - gained if differs(key, was.get(key), now.get(key)))


def kept_settings(config: Config, record: Record) -> dict[str, Any]:
    """Return the record's value of each setting that differs, and that the user has never set.

    Under other choices, such as another experiment, any difference may be the user's doing. A
    record may come from a download, so it decides no class and no location.
    """
    is_known = config.choices and record.given  # neither is, for a config that was not composed
    if not is_known or _recorded_choices(record) not in (set(), _choices(config)):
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
        and not (key in config.given or is_given(key, record.given))
        and not (key.endswith("_target_") or paths.paths_in(was[key]) or "://" in str(was[key]))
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


def with_start(config: Config) -> Config:
    """Return the config with each `auto` that depends on the model with which a run starts.

    A resumed run has its own values by now, and does not need `init_from` to be there.
    """
    optim, validation, recipe = config.optim, config.validation, config.precision
    is_guarded = not (config.trainable.lora or config.method.shortens_sampling)
    is_open = is_guarded and "auto" in (optim.fixed_codes, validation.keep_best)
    calibrated = None
    is_open = is_open or config.lora_rounding == "auto"
    if config.init_from and (is_open or recipe.leaves_fusing_open):
        with suppress(UserError):  # a new run opens it again, and says what is wrong
            reader = find_reader(config.init_from, ema=False, to_train=True)
            calibrated = reader.record if reader and reader.record.calibration else None
    changes: dict[str, Any] = {}
    if calibrated and is_guarded and optim.fixed_codes == "auto":
        changes["optim"] = optim.model_copy(update={"fixed_codes": True})
    if calibrated and is_guarded and validation.keep_best == "auto":
        changes["validation"] = validation.model_copy(update={"keep_best": True})
    if config.lora_rounding == "auto" and recipe.keeps_calibrated_scales:
        rounding = "beside" if calibrated else "merged" if qat_reason(config) else "after"
        changes["adapter"] = config.adapter.model_copy(update={"rounding": rounding})
        if calibrated and "precision.start" not in config.given:
            changes["precision"] = recipe = recipe.model_copy(update={"start": 0})
    if recipe.leaves_fusing_open:
        fuses = False
        if not calibrated or calibrated.config["precision"].get("fused_scales") is True:
            with suppress(UserError):  # the chosen layers may have no whole group
                expert = config.model.trained_experts()[0]
                _, prepared = meta_model(config.model, recipe.with_fused_scales(), expert)
                fuses = bool(calibrated) or not any(g.overridden for g in prepared.gemms.values())
        if (decided := recipe.with_fused_scales(fuses)) is not recipe:
            changes["precision"] = decided
    return config.model_copy(update=changes) if changes else config


def qat_reason(config: Config) -> str | None:
    """Return why a LoRA must train quantized, or None if it can train dense and be calibrated."""
    recipe = config.precision
    if given := sorted(config.given & {"precision.start", "precision.backward"}):
        return f"{given[0]} is set"
    if len(config.method.roles()) > 1:
        return "the method has a teacher"
    is_shipped = recipe.keeps_calibrated_scales and for_calibration(recipe, "nvfp4") == recipe
    if not is_shipped or recipe.changes_attention or recipe.has_static_scales:
        return "the precision is not nvfp4_qat as shipped, with dynamic scales"
    return None


def with_data(config: Config, sources: list[Source]) -> Config:
    """Return the config with what its start and sources decide, such as sound and length."""
    config = with_start(config)
    if (data := as_opened(config.data_settings, sources)) != config.data:
        return with_data(config.model_copy(update={"data": data}), sources)
    places = places_in_an_epoch(config.data_settings, sources)
    timed = config.with_epochs_of(places, config.global_batch_size)
    if timed.trainer != config.trainer:
        return with_data(timed, sources)
    config.check_shifts(shapes := {shape for source in sources for shape in source.stats.counts})
    if config.trainer.compile == "auto":
        trainer = config.trainer.model_copy(update={"compile": _compiling_pays(config, shapes)})
        config = config.model_copy(update={"trainer": trainer})
    if sampled_sources(config.data_settings, sources):
        if config.role(TEACHER).trainable.untrained_base:
            raise UserError(
                "data.train holds prompts, and an untrained teacher cannot sample them: add "
                "init_from=RUN or model.pretrained"
            )
        return config.with_sound(True).with_teacher_samples(True)
    if has_kind(sources, "prompt") and not has_sound(sources):
        with suppress(UserError):  # prompts are silent, unless a setting asks for sound
            return config.with_sound(False)
        return config.with_sound(True)
    return config.with_sound(has_sound(sources))


def _compiling_pays(config: Config, buckets: Collection[ClipShape]) -> bool:
    """Return whether a run's blocks can be compiled, and it is long enough to win the time back."""
    trainer, sparse = config.trainer, config.model.sparse_attention()
    # Compiled blocks that are offloaded keep no activations, which costs more than it saves.
    loses_levels = (
        trainer.offload_weights == "blocks" and trainer.activation_checkpointing == "auto"
    )
    return (
        not config.model.starts_random()
        and trainer.max_steps >= _STEPS_TO_REPAY_A_GRAPH * len(buckets)
        and not (sparse and sparse.ramp)  # each rise would compile again
        and trainer.can_compile
        and not loses_levels
        and config.mesh_shape.ring == 1
        and not code_digests(config)  # a user's class may break the graph, which is an error
        and trainer.accelerator != "cpu"
        and can_compile_for_gpu()
    )


def is_given(key: str, given: Collection[str]) -> bool:
    """Return whether a key was set, by itself or with a role's section that holds it."""
    return key in given or any(key.startswith(f"{each}.") for each in given if "." in each)


def _recorded_choices(record: Record) -> set[str]:
    """Return each `group=choice` of the run's command, if it is known."""
    return {entry for entry in record.given if "=" in entry}


def _choices(config: Config) -> set[str]:
    return {f"{group}={n}" for group, n in config.choices.items() if group not in _HOW_IT_RUNS}


# The default folder


def run_dir(config: Config) -> Path | str:
    """Return `run.dir`, or else the default folder of the run that this command began or begins."""
    if config.run.dir is not None:
        return config.run.dir
    name = default_name(config)
    found = {
        own: record
        for own, folder in _named_like(name)
        if (record := _record_in(folder)) and not _differences(config, record, folder)
    }
    own = Path(paths.absolute("runs"), name)
    if len(found) < 2:
        return next(iter(found), own)

    # One of them has spelled out today's default, where another keeps an earlier one.
    keys = [record.training_keys for record in found.values()]
    contested = {key for a in keys for b in keys for key in a if a[key] != b.get(key)}
    fitting = [
        folder
        for folder, record in found.items()
        if not (_recorded_choices(record) and contested & (config.given ^ set(record.given)))
    ]
    if own in (fitting or found) and all(_recorded_choices(each) for each in found.values()):
        return own
    if len(fitting) == 1:
        return fitting[0]
    commands = [f"  {command(config, f'run.dir={folder}')}" for folder in fitting or found]
    raise UserError("\n".join(["this command fits several runs. Choose one:", *commands]))


def stages_dir(name: str, configs_in: Callable[[Path], Mapping[str, Config]]) -> Path:
    """Return the default folder of a command that trains several stages, each in a subfolder.

    `name` is that of a new one, and `configs_in` gives the stages' configs under any such folder.
    """
    own = Path(paths.absolute("runs"), name)
    for _, root in () if own.exists() else _named_like(name):
        configs, alias = configs_in(root), root / f".also-{name}"
        begun = {stage: record for stage in configs if (record := _record_in(root / stage))}
        if any(_differences(configs[stage], r, root / stage) for stage, r in begun.items()):
            continue
        # Or else the name differs because a stage does, which has no record yet.
        is_renamed = any(
            not _recorded_choices(record) or record.folder != str(root / stage)
            for stage, record in begun.items()
        )
        if is_renamed or alias.exists() or begun.keys() == configs.keys():
            with suppress(OSError):  # the next checkpoint will show neither reason
                alias.touch()
            return root
    return own


def refuse_renamed_search(folder: Path, example: Config, swept: Collection[str]) -> None:
    """Raise UserError if a new search's trials may have begun in a folder of another name."""
    for _, other in () if folder.exists() else _named_like(folder.name):
        for trial in sorted(other.glob("*/")):
            record = _record_in(trial)
            if record and (not _recorded_choices(record) or record.folder != str(trial)):
                if _differences(example, record, trial).keys() <= set(swept):
                    raise UserError(
                        f"{other} holds a search with these settings: add run.dir={other} to "
                        f"continue it, or run.dir={folder} to begin another"
                    )
                break


def note_nearest_run(config: Config) -> None:
    """Print the folder of an earlier release's run that differs from a new one in few settings."""
    found = [
        (folder, _differences(config, record, folder))
        for _, folder in _named_like(default_name(config))
        if (record := _record_in(folder)) and not _recorded_choices(record)
    ]
    if near := [each for each in found if 0 < len(each[1]) <= 3]:
        folder, values = min(near, key=lambda each: len(each[1]))
        listed = " ".join(as_override(*each) for each in values.items())
        console.print(f"This is a new run. The one in {folder} has {listed}")


def _differences(config: Config, record: Record, folder: Path) -> dict[str, Any]:
    """Return the record's value of each setting that makes it the run of another command."""
    now, kept = folder_keys(config), kept_settings(config, record)
    was_open = record.batch_was_default and "backend" in record.config["strategy"]
    is_open = was_open and isinstance(now[BATCH], str)
    was = folder_keys_of(record.config, record.training_keys[BATCH], per_rank=is_open)
    with_project = paths.with_paths(was, lambda path: moved(path, record, Store.at(folder)))
    # The record has what the data made of an `auto`, which the launch checks once that is open.
    decided = {k for k in config.given if now.get(k) == "auto" and isinstance(was.get(k), int)}
    if not _recorded_choices(record) and was["data.caption_column"] is None:
        decided.add("data.caption_column")  # it may have been guessed, and must now be given
    return {
        key: was.get(key)
        for key in differing_keys(config, was, now)
        if key not in {*kept, *decided}
        and not _has_same_places(now.get(key), was.get(key), with_project.get(key))
    }


def _has_same_places(now: Any, was: Any, with_project: Any) -> bool:
    """Return whether a value is the recorded one, each path in its old place or its new one."""
    if paths.with_paths(now, lambda _: "/") != paths.with_paths(was, lambda _: "/"):
        return False
    places = zip(*map(paths.paths_in, (now, was, with_project)), strict=True)
    return all(path in allowed for path, *allowed in places)


def _named_like(name: str) -> Iterator[tuple[Path, Path]]:
    """Yield each folder whose name differs in its digest: without any sweep's label, and whole."""
    prefix = name.rpartition("-")[0]
    for folder in sorted(Path(paths.absolute("runs")).glob(f"{glob.escape(prefix)}-*/")):
        if match := re.fullmatch(rf"({re.escape(prefix)}-[0-9a-f]{{8}})(-\D.*)?", folder.name):
            yield folder.with_name(match[1]), folder


def _record_in(folder: Path) -> Record | None:
    with suppress(UserError, OSError):  # another's run, or a later release's, must not stop this
        return RunFolder(folder).newest_record()
    return None


# The commands that an error advises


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
    folders = itertools.chain([run], others)
    folder = next(each for each in folders if all(name.startswith(".") for name in each.names()))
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
