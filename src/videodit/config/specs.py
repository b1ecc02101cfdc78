"""The config's sections. The YAML files in `configs/hydra` explain each key and its default."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from videodit.config.data import DataSpec
from videodit.config.targets import component
from videodit.core.device import Accelerator
from videodit.core.paths import absolute
from videodit.core.spec import Spec
from videodit.methods import Method
from videodit.models.family import Family
from videodit.parallel import Plan
from videodit.quant import Recipe
from videodit.tasks import Task
from videodit.tracking import Logger

Beta = Annotated[float, Field(ge=0, lt=1)]


class RunSpec(Spec):
    dir: Path | None

    @field_validator("dir", mode="before")
    @classmethod
    def _absolute(cls, path: object) -> str | None:
        if path == "":
            raise ValueError("is empty: give a folder, or null for the default one")
        if "://" in str(path):
            raise ValueError("must be a local path")
        return None if path is None else absolute(str(path))


class TrainerSpec(Spec):
    max_steps: PositiveInt
    accelerator: Accelerator
    devices: PositiveInt
    num_nodes: PositiveInt
    activation_checkpointing: Literal["none", "full"]


class OptimSpec(Spec):
    lr: NonNegativeFloat
    betas: tuple[Beta, Beta]
    eps: PositiveFloat
    weight_decay: NonNegativeFloat
    warmup_steps: NonNegativeInt
    decay_fraction: float = Field(ge=0, le=1)
    max_grad_norm: NonNegativeFloat


class ValidationSpec(Spec):
    every: NonNegativeInt
    clips: PositiveInt
    steps: PositiveInt
    shift: PositiveFloat
    guidance: NonNegativeFloat
    negative_prompt: str
    seed: int


class CheckpointSpec(Spec):
    every: NonNegativeInt
    keep: NonNegativeInt


class LogSpec(Spec):
    every: NonNegativeInt
    sample_keys: bool


class Config(Spec):
    seed: int
    resume: Literal["auto", "never"]
    run: RunSpec
    model: Annotated[SerializeAsAny[Family], BeforeValidator(component(Family))]
    task: Annotated[SerializeAsAny[Task], BeforeValidator(component(Task))]
    method: Annotated[SerializeAsAny[Method], BeforeValidator(component(Method))]
    precision: Annotated[SerializeAsAny[Recipe], BeforeValidator(component(Recipe))]
    strategy: Annotated[SerializeAsAny[Plan], BeforeValidator(component(Plan))]
    logger: Annotated[SerializeAsAny[Logger], BeforeValidator(component(Logger))]
    trainer: TrainerSpec
    data: DataSpec
    optim: OptimSpec
    validation: ValidationSpec
    checkpoint: CheckpointSpec
    log: LogSpec
    callbacks: dict[str, dict[str, Any] | None]

    @property
    def batch_across_ranks(self) -> int:
        ranks = self.strategy.world_size(self.trainer.devices, self.trainer.num_nodes)
        return self.data.batch_size * ranks

    @property
    def global_batch_size(self) -> int:
        return self.data.global_batch_size or self.batch_across_ranks

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)

    @field_validator("resume", mode="before")
    @classmethod
    def _yes_or_no(cls, resume: object) -> object:
        return ("auto" if resume else "never") if isinstance(resume, bool) else resume

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        self.data.check_shapes(self.model.geometry())
        if self.global_batch_size % self.batch_across_ranks:
            raise ValueError(
                f"data.global_batch_size={self.global_batch_size} is not a whole number of "
                f"batches: use a multiple of {self.batch_across_ranks}"
            )
        if self.precision.dense_steps(self.trainer.max_steps) >= self.trainer.max_steps:
            raise ValueError(
                f"precision.start={self.precision.start} leaves none of the "
                f"trainer.max_steps={self.trainer.max_steps} steps quantized: lower it"
            )
        if self.data.val and not self.validation.every:
            raise ValueError("data.val has no effect with validation.every=0: set only one of them")
        if self.log.sample_keys and not self.log.every:
            raise ValueError("log.sample_keys has no effect with log.every=0: use log.every=1")
        return self
