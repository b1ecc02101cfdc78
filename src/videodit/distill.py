"""`videodit distill`: a QAT fine-tune, DMD2, the packed export and the report, as one command."""

import gc
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from videodit.cluster.placement import Launcher, is_first_task
from videodit.cluster.preemption import requeueing
from videodit.config.compose import compose, composed_settings
from videodit.config.identity import default_name
from videodit.config.overrides import key_of, quoted_text
from videodit.config.serving import classes_of
from videodit.config.specs import Config
from videodit.config.targets import CONFIG_DIR
from videodit.config.yaml_files import read_yaml, yaml_files
from videodit.core.console import console, print_rows, silenced
from videodit.core.device import Accelerator, Compute
from videodit.core.errors import UserError
from videodit.core.version import __version__
from videodit.data.find_shards import lists_only_prompts
from videodit.data.open import layout_options
from videodit.evaluation.candidates import Candidates, GivenModel
from videodit.evaluation.compare import CompareOptions
from videodit.evaluation.report import SUMMARY, print_report, write_report
from videodit.export.engines import ENGINE_FORMATS, engines_for
from videodit.export.formats import ExportOptions
from videodit.export.packed import as_served
from videodit.export.workflow import workflow_of
from videodit.files import outputs
from videodit.files.checksums import digest_of
from videodit.files.inventory import is_report
from videodit.files.paths import absolute
from videodit.files.store import Store
from videodit.inference.model import ServedModel
from videodit.inference.prompts import shipped_prompts
from videodit.inference.validation_set import needs_pictures
from videodit.ptq.export import export_model
from videodit.ptq.own_samples import split_off
from videodit.runs.folder import RunFolder
from videodit.runs.record import IN_EXPORT, Record, whole_export
from videodit.runs.saved import SavedModel
from videodit.runs.settings import stages_dir
from videodit.runs.side_files import DEFAULT_STEM
from videodit.training.train import train

RECIPES = CONFIG_DIR.with_name("distill")
TEACHER, FINETUNE, DMD2 = STAGES = ("teacher", "finetune", "dmd2")
_ALL = "all"
_DISPLACES = {
    "strategy": ("strategy.",),
    "data": ("data.demo_clips",),
    "data.train": ("data.demo_clips",),
}
"""The user's keys that drop those of a recipe's overrides with which they would clash."""
_NOT_SHARED = {
    TEACHER: ("precision.", "adapter.", "roles.", "model.spars", "trainer.sparse_attention."),
    FINETUNE: ("roles.",),
    DMD2: (),
}
"""What a stage does not take from the overrides for all: the teacher stays dense and has no
adapter, and only DMD2 has roles."""


@dataclass(frozen=True)
class Stages:
    """The folder of a distillation, and the config of each stage that trains."""

    dir: Path
    configs: dict[str, Config]
    """The configs by stage, in order. Each stage has its own folder in `dir`."""

    @classmethod
    def plan(cls, recipe: str | None, overrides: Sequence[str]) -> "Stages":
        """Return the stages of a recipe, or of the model's own, having checked every config."""
        fitting = _recipe_for(overrides)
        if (recipe := recipe or fitting) == "nano" != fitting:
            raise UserError("--recipe nano would ruin a pretrained model: remove it")
        folders = [text.partition("=")[2] for text in overrides if key_of(text) == "run.dir"]
        stages = stage_overrides(recipe, [t for t in overrides if key_of(t) != "run.dir"])
        if "://" in (root := folders[-1] if folders else "null") or not root:
            raise UserError("distill needs a folder on disk as run.dir: give one, or leave it out")
        if root == "null":
            configs = _link("/", stages, overrides).values()
            name = f"distill-{Path(recipe).stem}-{digest_of(list(map(default_name, configs)))[:8]}"
            root = str(stages_dir(name, lambda root: _link(str(root), stages, overrides)))
        return cls(Path(absolute(root)), _link(absolute(root), stages, overrides))


def _recipe_for(overrides: Sequence[str]) -> str:
    """Return the shipped recipe that fits the model which the overrides choose."""
    keys = ("model", "model.variant", "model.pretrained", "experiment", "hydra.searchpath")
    settings = composed_settings([text for text in overrides if key_of(text) in keys])["model"]
    if settings.get("pretrained") is None:
        return "nano"
    return "wan_1_3b_fp4" if settings["variant"] == "t2v-1.3b" else "pretrained"


def distill(stages: Stages, seeds: int) -> None:
    """Train each stage, then pack the student and write the report.

    Finished stages are skipped. Under torchrun or srun, only the first task does the last two.
    """
    _check_before_training(stages)
    count = len(stages.configs) + 2
    for number, (name, config) in enumerate(stages.configs.items(), start=1):
        with silenced(not is_first_task()):
            console.print(f"Stage {number} of {count}: {name}", style="bold")
        train(config)
        gc.collect()  # its model is held in reference cycles
    if not is_first_task():
        return

    config, packed, report = stages.configs[DMD2], stages.dir / "packed", stages.dir / "report"
    student = SavedModel.open(str(stages.dir / DMD2 / "export"), classes=classes_of(config))
    with requeueing(config.slurm.requeue):
        console.print(f"Stage {count - 1} of {count}: the packed export", style="bold")
        _pack(student, packed, "nvfp4", config.trainer.accelerator)
        shipped = SavedModel.open(str(packed), classes=classes_of(config))
        # An export outside its run names no data, and no judge.
        sampler = shipped.config.validation.model_copy(update={"judge": config.validation.judge})
        own = {"data": student.config.data, "validation": sampler}
        shipped = replace(shipped, config=shipped.config.model_copy(update=own))
        served = {form: stages.dir / form for form in _served_formats(shipped)}
        for form, out in served.items():
            _pack(shipped, out, form, config.trainer.accelerator)
        console.print(f"Stage {count} of {count}: the report", style="bold")
        print_report(_report(stages, shipped, report, seeds), report)
    rows = [("dense", str(stages.dir / DMD2 / "export")), ("packed", str(packed))]
    rows += [(form, f"{out}, with the commands in its README.md") for form, out in served.items()]
    print_rows(
        "Distilled", [*rows, ("sample", f"videodit sample {packed} --prompt TEXT --out a.mp4")]
    )


def _pack(saved: SavedModel, out: Path, form: Any, accelerator: Accelerator) -> None:
    """Export the student, calibrated if it trained dense linears, unless `out` has it already."""
    record = whole_export(Store.at(out))
    if not (record and saved.record and _stamp(record) == _stamp(saved.record)):
        model = ServedModel(
            saved, Compute.resolve(accelerator, saved.config.precision.compute_dtype)
        )
        options = ExportOptions(format=form, accelerator=accelerator, force=True)
        export_model(model, Store.at(out), options)


def _served_formats(student: SavedModel) -> list[str]:
    """Return the format of each program that can run the packed student with its own solver."""
    config, formats = student.config, []
    if workflow_of(config, DEFAULT_STEM, has_branch=False):
        formats.append("comfyui")
    for form in ENGINE_FORMATS:
        served = as_served(config, form, student.has_branch)
        if served.model and engines_for(served):
            formats.append(form)
    return formats


def _check_before_training(stages: Stages) -> None:
    """Refuse to change weights that a later stage started from, and refuse a rounded teacher."""
    for name, later in pairwise(stages.configs):
        exported = Record.load_if_whole(Store.at(stages.dir / name / "export"), IN_EXPORT)
        folder, trainer = RunFolder(stages.dir / later), stages.configs[name].trainer
        if not (exported and (folder.checkpoints.folder.names() or folder.export.names())):
            continue
        if trainer.epochs:
            trains_on = trainer.epochs > (exported.config["trainer"].get("epochs") or 0)
        else:
            trains_on = trainer.max_steps > exported.step
        if trains_on:
            raise UserError(
                f"{later} has started from step {exported.step} of {name}, which would now train "
                f"on: set a new run.dir, or move {stages.dir / later} and the later stages away"
            )
    source = stages.configs[DMD2].role("teacher").init_from
    if source and (record := Record.load(Store.at(source), IN_EXPORT)) and record.calibration:
        raise UserError(
            f"the teacher would have the rounded weights of {source}: name the dense model in "
            "roles.teacher.init_from"
        )


def _report(stages: Stages, student: SavedModel, out: Path, seeds: int) -> dict[str, Any]:
    """Write the report and return its summary, unless `out` already holds this student's."""
    assert student.record is not None
    config, stamp = stages.configs[DMD2], digest_of(_stamp(student.record), seeds, __version__)
    if is_report(out):
        with suppress(ValueError):  # it is damaged
            if (summary := json.loads((out / SUMMARY).read_bytes())).get("made_from") == stamp:
                return summary
    elif out.exists() and not outputs.is_empty(out):
        raise UserError(f"{out} holds files that are not a report: move them away")
    own, finetune = config.role("teacher"), stages.configs[FINETUNE]
    if own.init_from:
        teacher = SavedModel.open(own.init_from, classes=classes_of(own))
    else:  # sampled as the fine-tune validated
        parts = {"model": own.model, "adapter": own.adapter}
        teacher = SavedModel.pretrained(finetune.model_copy(update=parts))
    options = CompareOptions(seeds=seeds, accelerator=config.trainer.accelerator, force=True)
    if config.model.pretrained and not (config.data.val or needs_pictures(config)):
        unseen = split_off(shipped_prompts(config.data.trigger))[1]
        options = options.model_copy(update={"prompts": tuple(unseen)})
    candidates = Candidates.of(GivenModel(teacher), [GivenModel(student)])
    return write_report(candidates, out, options, made_from=stamp)


def _stamp(record: Record) -> str:
    return digest_of(record.step, record.run_digest)


def stage_overrides(recipe: str, overrides: Sequence[str]) -> dict[str, list[str]]:
    """Return each training stage's overrides, in order, without those that link the stages.

    `STAGE.KEY=VALUE` is for that stage alone. The teacher stage makes a dense base model, so it is
    left out if the user names one. Each key has one override, the user's before the recipe's.
    """
    lists = _read(recipe)
    given: dict[str, list[str]] = {name: [] for name in (_ALL, *STAGES)}
    for text in overrides:
        stage, _, rest = text.lstrip("+~").partition(".")
        is_own = stage in STAGES and "=" not in stage
        signs = text[: len(text) - len(text.lstrip("+~"))]
        given[stage if is_own else _ALL].append(signs + rest if is_own else text)

    has_base = any(key_of(text) in ("init_from", "model.pretrained") for text in given[_ALL])
    stages = [stage for stage in STAGES if stage != TEACHER or (stage in lists and not has_base)]
    if given[TEACHER] and TEACHER not in stages:
        raise UserError(
            f"teacher.{given[TEACHER][0]} has no effect, since no teacher is trained: for the "
            "teacher of DMD2, use dmd2.roles.teacher"
        )
    for text in given[_ALL]:
        if key_of(text) in ("method", "resume"):
            raise UserError(f"{text} cannot hold for every stage: give it as STAGE.{text}")

    overrides_by_stage = {}
    for stage in stages:
        shared = [
            text
            for text in given[_ALL]
            if not f"{key_of(text)}.".startswith(_NOT_SHARED[stage])
            or key_of(text) == "precision.compute_dtype"
        ]
        users = shared + given[stage]
        clashing = tuple(start for text in users for start in _DISPLACES.get(key_of(text), ()))
        recipes = [*lists.get(_ALL, []), *lists.get(stage, [])]
        kept = [text for text in recipes if not text.startswith(clashing)]
        overrides_by_stage[stage] = list({key_of(text): text for text in kept + users}.values())
    return overrides_by_stage


def _read(recipe: str) -> dict[str, list[str]]:
    """Return a recipe's overrides by stage, after those of the recipe that it is `like`."""
    shipped = yaml_files(RECIPES)
    if not (file := shipped.get(recipe, Path(recipe))).is_file():
        raise UserError(f"--recipe {recipe} does not exist: use {', '.join(shipped)}, or a file")
    stored = {name: value for name, value in read_yaml(file).items() if value is not None}
    like = stored.pop("like", None)
    for name, texts in stored.items():
        if name not in (_ALL, *STAGES) or not isinstance(texts, list):
            raise UserError(f"{file} should hold lists of KEY=VALUE under all, {', '.join(STAGES)}")
        if wrong := [text for text in texts if not isinstance(text, str)]:
            raise UserError(
                f"{file} has {wrong[0]} under {name}: write it as KEY=VALUE, and in 'quotes' if "
                "the value has a colon"
            )
    if like is not None and str(like) not in shipped:
        raise UserError(f"{file} is like {like}, which does not exist: use {', '.join(shipped)}")
    under = _read(like) if like else {}
    return {name: under.get(name, []) + stored.get(name, []) for name in under | stored}


def _link(root: str, stages: dict[str, list[str]], given: Sequence[str]) -> dict[str, Config]:
    """Return the stages' configs, each starting from the export of the one before.

    DMD2's teacher is the base model, unless the user names another. `given` are the user's own
    overrides.
    """
    configs: dict[str, Config] = {}
    for name, overrides in stages.items():
        keys, links = set(map(key_of, overrides)), [f"run.dir={Path(root, name)}"]
        if "callbacks.export.formats" not in keys and "callbacks.export" not in keys:
            links.append("callbacks.export.formats=[]")  # the student is packed at the end
        if configs:
            links.append(f"init_from={Path(root, list(configs)[-1], 'export')}")
        if name == DMD2:
            if "method" not in keys:
                links.append("method=dmd2")
            if not any(
                key.startswith(("roles.teacher.init_from", "roles.teacher.model")) for key in keys
            ):
                links.append(f"roles.teacher.init_from={configs[FINETUNE].init_from or 'model'}")
            links += _merged_once(configs[FINETUNE], keys)
        try:
            config = compose(whole := [*_strategy(overrides), *overrides, *links])
            if changes := _for_prompts(name, config, configs.get(FINETUNE), given):
                config = compose([*whole, *changes])
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
        if not config.callbacks.get("export"):
            raise UserError(f"{name}: the next stage reads its export: keep callbacks.export")
        configs[name] = config
    return configs


def _for_prompts(
    name: str, config: Config, finetune: Config | None, given: Sequence[str]
) -> list[str]:
    """Return the overrides that let a stage train on prompts, if its `data.train` has some.

    The fine-tune learns on the base model's samples, and DMD2's student on its own.
    """
    if not _has_prompts(config):
        return []
    if name == TEACHER and config.method.needs_videos:
        raise UserError(
            "data.train holds prompts, on which no base model can be trained: add init_from=RUN "
            "or model.pretrained, or give this stage videos with teacher.data.train"
        )
    changes, chosen = {}, {key_of(text).removeprefix(f"{name}.") for text in given}
    if config.method.needs_videos:
        wanted = {FINETUNE: ("teacher_weight", 1), DMD2: ("rollout", "simulate")}
        key, value = wanted[name]
        if hasattr(config.method, key):
            changes[f"method.{key}"] = value
    if finetune and finetune.method.takes_teacher_samples and _has_prompts(finetune):
        # The fine-tune has learnt on samples with sound, if the model makes any.
        before, after = config.model.model_dump(), config.model.with_sound(True).model_dump()
        changes |= {f"model.{k}": v for k, v in after.items() if v != before[k]}
    return [f"{key}={value}" for key, value in changes.items() if key not in chosen]


def _has_prompts(config: Config) -> bool:
    options = layout_options(config.data_settings, "train")
    return any(lists_only_prompts(pattern, options) for pattern in config.data.train or ())


def _strategy(overrides: list[str]) -> list[str]:
    """Return `strategy=fsdp` if there are several ranks and nobody has chosen a strategy."""
    values = {key_of(text): text.partition("=")[2] for text in overrides}
    counts = {values.get(f"trainer.{key}", "1") for key in ("devices", "num_nodes")}
    launcher = Launcher.detect()
    several = counts != {"1"} or (launcher and launcher.tasks > 1)
    return ["strategy=fsdp"] if several and "strategy" not in values else []


def _merged_once(finetune: Config, keys: set[str]) -> list[str]:
    """Return DMD2's overrides that give the adapter files to the teacher alone.

    The fine-tuned weights hold those files already, and the base model does not.
    """
    links = ["adapter.init_from=[]"] if "adapter.init_from" in keys else []
    if files := finetune.adapter.merge:
        quoted = [
            f"{{path:{quoted_text(f.path)},scale:{f.scale},expert:{f.expert or 'null'}}}"
            for f in files
        ]
        links += ["adapter.merge=[]", f"roles.teacher.adapter.merge=[{','.join(quoted)}]"]
    return links
