"""The whole config. The YAML files in `configs/hydra` explain each key and its default."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any, Self

import torch
import yaml
from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)

from videodit.cluster.placement import fill_counts
from videodit.config.agreement import check_execution, check_length, check_model, check_sections
from videodit.config.optim import OptimSpec
from videodit.config.roles import RoleSpec, role_config
from videodit.config.sections import (
    CheckpointSpec,
    EmaSpec,
    LogSpec,
    ProfileSpec,
    RunSpec,
    SlurmSpec,
)
from videodit.config.targets import component, target_class
from videodit.config.trainer import TrainerSpec
from videodit.config.validation import ValidationSpec
from videodit.core.errors import UserError
from videodit.core.paths import location, redact_urls
from videodit.core.shapes import ClipShape
from videodit.core.spec import Spec
from videodit.data.open import as_opened, has_kind, has_sound, sampled_sources
from videodit.data.settings import DataSettings
from videodit.data.source import Source
from videodit.data.spec import DataSpec
from videodit.lora import Adapter, LoRA
from videodit.methods import Method
from videodit.methods.method import STUDENT, TEACHER
from videodit.models.blocks.activation_checkpointing import SavedActivations
from videodit.models.blocks.wrap import BlockWrapper
from videodit.models.family import Family
from videodit.models.trainable import Trainable
from videodit.parallel import Strategy
from videodit.parallel.mesh import MeshShape
from videodit.parallel.strategy import DistributedStrategy
from videodit.quant import Recipe
from videodit.tasks import Task
from videodit.tracking.logger import AnyLightningLogger, Logger


def _logger(section: object) -> object:
    """Validate the `logger` section, which names one of our choices or a Lightning logger."""
    if isinstance(section, Logger):
        return section
    if issubclass(target_class(section, object, "Logger"), Logger):
        return component(Logger)(section)
    from lightning.pytorch.loggers import Logger as LightningLogger

    target_class(section, LightningLogger)  # type: ignore[type-abstract]
    return AnyLightningLogger.model_validate(section)


class Config(Spec):
    """All the settings of a run, checked and frozen. `videodit.compose` makes one."""

    overrides: tuple[str, ...] = Field(default=(), exclude=True, repr=False)
    """What `compose` was given. Like `given` and `choices`, it is empty in a loaded config."""
    given: frozenset[str] = Field(default=frozenset(), exclude=True, repr=False)
    """The dotted keys and the groups that the user set, in overrides or in their own YAML files."""
    choices: dict[str, str] = Field(default={}, exclude=True, repr=False)
    """The choice that each group has, such as `{"precision": "bf16"}`, whoever made it."""
    seed: int
    resume: str
    """`auto`, `never`, or the location of a checkpoint or a run."""
    init_from: str | None
    optimized_metric: str | tuple[str, ...] | None
    run: RunSpec
    model: Annotated[SerializeAsAny[Family], BeforeValidator(component(Family))]
    task: Annotated[SerializeAsAny[Task], BeforeValidator(component(Task))]
    method: Annotated[SerializeAsAny[Method], BeforeValidator(component(Method))]
    precision: Annotated[SerializeAsAny[Recipe], BeforeValidator(component(Recipe))]
    adapter: Annotated[SerializeAsAny[Adapter], BeforeValidator(component(Adapter))]
    strategy: Annotated[SerializeAsAny[Strategy], BeforeValidator(component(Strategy))]
    logger: Annotated[SerializeAsAny[Logger], BeforeValidator(_logger)]
    roles: dict[str, RoleSpec]
    trainer: TrainerSpec
    data: DataSpec
    optim: OptimSpec
    validation: ValidationSpec
    checkpoint: CheckpointSpec
    ema: EmaSpec
    slurm: SlurmSpec
    log: LogSpec
    profile: ProfileSpec
    callbacks: dict[str, dict[str, Any] | None]

    _teacher_samples: bool = False

    def __eq__(self, other: object) -> bool:
        """Compare the settings, whether they were given or left to their defaults."""
        if not isinstance(other, Config):
            return NotImplemented
        origins = {"overrides": (), "given": frozenset(), "choices": {}}
        return Spec.__eq__(*(config.model_copy(update=origins) for config in (self, other)))

    @property
    def teacher_samples(self) -> bool:
        """Whether the teacher samples videos for prompts of `data.train`. `with_data` finds out."""
        return self._teacher_samples

    @property
    def optimized_metrics(self) -> tuple[str, ...]:
        """The metrics that `optimized_metric` names: none, one or several."""
        names = self.optimized_metric
        return (names,) if isinstance(names, str) else names or ()

    @property
    def mesh_shape(self) -> MeshShape:
        return self.strategy.mesh_shape(self.trainer.devices, self.trainer.num_nodes)

    @property
    def batch_across_ranks(self) -> int:
        return self.data.batch_size * self.mesh_shape.data

    @property
    def global_batch_size(self) -> int:
        return self.data.global_batch_size or self.batch_across_ranks

    @property
    def micro_batches(self) -> int:
        return self.global_batch_size // self.batch_across_ranks

    @property
    def data_settings(self) -> DataSettings:
        return DataSettings(
            data=self.data,
            model=self.model,
            task=self.task,
            seed=self.seed,
            global_batch_size=self.global_batch_size,
            trains_on_prompts=not self.method.needs_videos,
            takes_teacher_samples=self.method.needs_videos and self.method.takes_teacher_samples,
            guidance_prompt=self.method.guidance_prompt,
            other_prompts=self.method.other_prompts,
            given=self.given,
            ranks_on_host=self.trainer.devices,
            validates=bool(self.validation.every),
            negative_prompt=self.validation.negative_prompt,
            samples_with_guidance=self.validation.is_guided,
        )

    @property
    def trainable(self) -> Trainable:
        return Trainable(
            lora=self.adapter if isinstance(self.adapter, LoRA) else None,
            part=self.task.trained_part(self.model.inputs()),
            freeze=self.optim.freeze,
            untrained_base=self.model.starts_random() and not self.init_from,
        )

    @property
    def block_wrapper(self) -> BlockWrapper:
        trainer = self.trainer
        saved = None if trainer.kept is None else SavedActivations(*trainer.kept)
        return BlockWrapper(saved, trainer.compile, trainer.offload_weights)

    def role(self, name: str) -> "Config":
        """Return the config with a role's own model, weights, precision, adapter and optimizer."""
        return role_config(self, name)

    def loaded_experts(self, name: str) -> list[str]:
        """Return the experts that a role loads: those that train, and any that only sample."""
        role = self.method.roles()[name]
        every = not role.trains if role.every_expert is None else role.every_expert
        samples = self.validation.every and (name == STUDENT or role.every_expert is None)
        samples = samples or (name == TEACHER and self.teacher_samples)
        return list(self.model.experts()) if every or samples else self.model.trained_experts()

    def trainables(self, name: str) -> dict[str, Trainable | None]:
        """Return what trains in each expert that a role loads, or None for a frozen one."""
        trained = self.model.trained_experts() if self.method.roles()[name].trains else []
        trainable = self.role(name).trainable
        return {e: trainable if e in trained else None for e in self.loaded_experts(name)}

    def start_alike(self, *names: str) -> bool:
        """Return whether these roles have the same initial weights."""
        first, *others = [(c.model, c.init_from, c.adapter.merge) for c in map(self.role, names)]
        return all(other == first for other in others)

    def with_global_batch_size(self, size: int) -> Self:
        data = self.data.model_copy(update={"global_batch_size": size})
        return self.model_copy(update={"data": data})

    def with_epochs_of(self, samples: int, batch: int) -> Self:
        """Return the config whose steps are `trainer.epochs` passes over so many samples."""
        if not (epochs := self.trainer.epochs):
            return self
        steps = math.ceil(round(epochs * samples / batch, 6))
        trainer = self.trainer.model_copy(update={"max_steps": max(1, steps)})
        config = self.model_copy(update={"trainer": trainer})
        try:
            check_length(config)
        except ValueError as error:
            raise UserError(f"trainer.epochs={epochs:g} is {steps:,} steps, and {error}") from None
        return config

    def check_shifts(self, shapes: Iterable[ClipShape] = ()) -> None:
        """Raise UserError if training or sampling has an absurd shift, at any size of clip.

        The sizes are those of the `data` section, and any other `shapes`.
        """
        buckets, geometry = self.data.all_buckets, self.model.geometry()
        sizes = [*buckets.sizes, *filter(None, self.data.sizes or ())]
        longest = [ClipShape(max(buckets.lengths), *size, buckets.fps) for size in sizes]
        tokens = max(map(geometry.tokens, [*longest, *shapes]))
        self.method.check_shift(tokens)
        if self.validation.every:
            self.validation.schedule(tokens)

    def with_data(self, sources: list[Source]) -> Self:
        """Return the config with what the sources decide: sound, teacher's samples and length."""
        if (data := as_opened(self.data_settings, sources)) != self.data:
            return self.model_copy(update={"data": data}).with_data(sources)
        timed = self.with_epochs_of(sum(map(len, sources)), self.global_batch_size)
        if timed.trainer != self.trainer:
            return timed.with_data(sources)
        self.check_shifts(shape for source in sources for shape in source.stats.counts)
        if sampled_sources(self.data_settings, sources):
            if self.role(TEACHER).trainable.untrained_base:
                raise UserError(
                    "data.train holds prompts, and an untrained teacher cannot sample them: add "
                    "init_from=RUN or model.pretrained"
                )
            return self.with_sound(True).with_teacher_samples(True)
        if has_kind(sources, "prompt") and not has_sound(sources):
            with suppress(UserError):  # prompts are silent, unless a setting asks for sound
                return self.with_sound(False)
            return self.with_sound(True)
        return self.with_sound(has_sound(sources))

    def with_teacher_samples(self, needed: bool) -> Self:
        config = self.model_copy()
        config._teacher_samples = needed
        return config

    def with_sound(self, present: bool) -> Self:
        """Return the config for data that has sound, or has none."""
        if (model := self.model.with_sound(present)) is self.model:
            return self
        validation = self.validation.model_copy(update={} if present else {"audio_guidance": None})
        try:
            self.method.check_task(self.task, present)
        except ValueError as error:
            raise UserError(str(error)) from None
        return self.model_copy(update={"model": model, "validation": validation})

    def to_yaml(self) -> str:
        """Return the settings as YAML, without the signature of any URL."""
        settings = redact_urls(self.model_dump(mode="json"))
        return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)

    @field_validator("resume", mode="before")
    @classmethod
    def _word_or_location(cls, resume: object) -> str:
        words = {"true": "auto", "yes": "auto", "false": "never", "no": "never"}
        word = words.get(str(resume).lower(), str(resume))
        if resume is None or not word:
            raise ValueError("should be auto, never, or the folder of a checkpoint")
        return word if word in ("auto", "never") else location(word)

    @field_validator("init_from")
    @classmethod
    def _location(cls, path: str | None) -> str | None:
        return path and location(path)

    @field_validator("roles")
    @classmethod
    def _only_those_that_are_set(cls, roles: dict[str, RoleSpec]) -> dict[str, RoleSpec]:
        return {name: role for name, role in roles.items() if role != RoleSpec()}

    @field_validator("trainer", mode="before")
    @classmethod
    def _count_ranks(cls, trainer: Any, info: ValidationInfo) -> object:
        """Replace `auto`, so that the saved config says what the run really had."""
        if not isinstance(trainer, dict):
            return trainer
        keys = ("devices", "num_nodes")
        is_open = [trainer.get(key) in ("auto", -1) for key in keys]
        counts = (1, 1)
        if isinstance(info.data.get("strategy"), DistributedStrategy):
            given = [
                n if isinstance(n := trainer.get(key), int) and n > 0 else None for key in keys
            ]
            gpus = 0 if trainer.get("accelerator") == "cpu" else torch.cuda.device_count()
            counts = fill_counts(given[0], given[1], gpus)
        return trainer | {k: n for k, n, fill in zip(keys, counts, is_open, strict=True) if fill}

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        check_model(self)
        check_sections(self)
        check_execution(self)
        if not self.trainer.epochs:
            check_length(self)
        return self
