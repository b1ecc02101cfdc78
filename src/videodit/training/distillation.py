"""`videodit distill`: a QAT fine-tune, DMD2, the packed export and the report, as one command."""

import gc
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from videodit.cluster.placement import Launcher
from videodit.cluster.world import World
from videodit.config.compose import compose
from videodit.config.identity import default_name
from videodit.config.overrides import key_of, quoted_text
from videodit.config.specs import Config
from videodit.config.stages import DMD2, FINETUNE, TEACHER, stage_overrides
from videodit.core import outputs, signals
from videodit.core.console import console, print_rows, silenced
from videodit.core.digest import digest_of
from videodit.core.errors import UserError
from videodit.core.inventory import is_report
from videodit.core.paths import absolute
from videodit.core.version import __version__
from videodit.data.find_shards import lists_only_prompts
from videodit.data.open import layout_options
from videodit.evaluation import compare
from videodit.evaluation.arms import Lineup
from videodit.evaluation.report import SUMMARY, print_report, write_report
from videodit.export.formats import Options, export
from videodit.inference.saved import Saved
from videodit.runs.default_folder import stages_dir
from videodit.runs.exports import whole_export
from videodit.runs.folder import RunFolder
from videodit.runs.record import IN_EXPORT, Record
from videodit.runs.store import Store
from videodit.training.preemption import conclude
from videodit.training.train import train


@dataclass(frozen=True)
class Stages:
    """The folder of a distillation, and the config of each stage that trains."""

    dir: Path
    configs: dict[str, Config]
    """The configs by stage, in order. Each stage has its own folder in `dir`."""

    @classmethod
    def plan(cls, recipe: str, overrides: Sequence[str]) -> "Stages":
        """Return the stages of a recipe, having checked every stage's config."""
        folders = [text.partition("=")[2] for text in overrides if key_of(text) == "run.dir"]
        stages = stage_overrides(recipe, [t for t in overrides if key_of(t) != "run.dir"])
        if "://" in (root := folders[-1] if folders else "null") or not root:
            raise UserError("distill needs a folder on disk as run.dir: give one, or leave it out")
        if root == "null":
            configs = _link("/", stages, overrides).values()
            name = f"distill-{Path(recipe).stem}-{digest_of(list(map(default_name, configs)))[:8]}"
            root = str(stages_dir(name, lambda root: _link(str(root), stages, overrides)))
        return cls(Path(absolute(root)), _link(absolute(root), stages, overrides))


def distill(stages: Stages, seeds: int) -> None:
    """Train each stage, then pack the student and write the report.

    Finished stages are skipped. Under torchrun or srun, only the first task does the last two.
    """
    launcher, count = Launcher.detect(), len(stages.configs) + 2
    is_first = launcher is None or launcher.task == 0
    _refuse_stale_stages(stages)
    _refuse_rounded_teacher(stages.configs[DMD2])
    for number, (name, config) in enumerate(stages.configs.items(), start=1):
        with silenced(not is_first):
            console.print(f"Stage {number} of {count}: {name}", style="bold")
        train(config)
        gc.collect()  # its model is held in reference cycles
    if not is_first:
        return

    config, packed, report = stages.configs[DMD2], stages.dir / "packed", stages.dir / "report"
    student = Saved.open(str(stages.dir / DMD2 / "export"))
    with _requeueing(config.slurm.requeue):
        console.print(f"Stage {count - 1} of {count}: the packed export", style="bold")
        record = _pack(student, Store.at(packed))
        console.print(f"Stage {count} of {count}: the report", style="bold")
        print_report(_report(stages, student, report, seeds), report)
    rows = [("dense", str(stages.dir / DMD2 / "export")), ("packed", str(packed))]
    if record.post_training:
        rows.append(("", "its linears were quantized after training, and the report's were not"))
    print_rows(
        "Distilled", [*rows, ("sample", f"videodit sample {packed} --prompt TEXT --out a.mp4")]
    )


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


def _refuse_stale_stages(stages: Stages) -> None:
    """Raise UserError if training a stage on would change weights that the next started from."""
    for (name, config), later in zip(
        stages.configs.items(), list(stages.configs)[1:], strict=False
    ):
        exported = Record.load_if_whole(Store.at(stages.dir / name / "export"), IN_EXPORT)
        has_begun = RunFolder(stages.dir / later).checkpoints.folder.names()
        has_begun += Store.at(stages.dir / later / "export").names()
        if exported and has_begun and _trains_on(config, exported):
            raise UserError(
                f"{later} has started from step {exported.step} of {name}, which would now train "
                f"on: set a new run.dir, or move {stages.dir / later} and the later stages away"
            )


def _refuse_rounded_teacher(config: Config) -> None:
    source = config.role("teacher").init_from
    if source and (record := Record.load(Store.at(source), IN_EXPORT)) and record.calibration:
        raise UserError(
            f"the teacher would have the rounded weights of {source}: name the dense model in "
            "roles.teacher.init_from"
        )


def _pack(student: Saved, out: Store) -> Record:
    """Write the packed export, unless `out` already holds that of this student."""
    made = whole_export(out)
    if made and student.record and _stamp(made) == _stamp(student.record):
        return made
    options = Options(accelerator=student.config.trainer.accelerator, force=True)
    return export(student, out, "nvfp4", options)


def _report(stages: Stages, student: Saved, out: Path, seeds: int) -> dict[str, Any]:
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
        teacher = Saved.open(own.init_from)
    else:  # sampled as the fine-tune validated
        parts = {"model": own.model, "adapter": own.adapter}
        teacher = Saved.pretrained(finetune.model_copy(update=parts))
    options = compare.Options(seeds, config.trainer.accelerator)
    return write_report(Lineup.of(teacher, [student]), out, options, force=True, made_from=stamp)


def _stamp(record: Record) -> str:
    return digest_of(record.step, record.run_digest)


@contextmanager
def _requeueing(requeue: bool) -> Iterator[None]:
    """Stop at once on a requeueing signal, and requeue the job.

    The last two stages have nothing to save, and their files appear whole or not at all.
    """
    with signals.catching(signals.REQUEUEING):
        try:
            with signals.interrupting():
                yield
        except signals.Stopped as stopped:
            raise conclude(stopped.cause, requeue, World()) from None


def _trains_on(config: Config, exported: Record) -> bool:
    """Return whether a stage would take more steps than its export has."""
    if config.trainer.epochs:
        return config.trainer.epochs > (exported.config["trainer"].get("epochs") or 0)
    return exported.step < config.trainer.max_steps
