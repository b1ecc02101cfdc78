"""The config's sections. The YAML files in `configs/hydra` explain each key and its default."""

from pathlib import Path
from typing import Annotated, Any, Self

import torch
import yaml
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)

from videodit.cluster.placement import fill_counts
from videodit.config.data import DataSpec
from videodit.config.optim import OptimSpec
from videodit.config.roles import RoleSpec, check_role, role_config
from videodit.config.sections import CheckpointSpec, EmaSpec, LogSpec, ProfileSpec, SlurmSpec
from videodit.config.targets import component
from videodit.config.trainer import TrainerSpec
from videodit.core.errors import UserError
from videodit.core.paths import absolute_if_present, location
from videodit.core.spec import Spec
from videodit.data.files import is_remote
from videodit.evaluation.frechet import Frechet
from videodit.execution.blocks import Execution
from videodit.execution.tape import Keeping
from videodit.lora import Adapter, LoRA, NoAdapter
from videodit.methods import Method
from videodit.methods.method import STUDENT
from videodit.models.family import Family
from videodit.parallel import Plan
from videodit.parallel.mesh import MeshShape
from videodit.parallel.plan import DistributedPlan
from videodit.quant import Recipe
from videodit.quant.recipe import LinearRecipe
from videodit.sampling.sampler import Sampler
from videodit.tasks import Task, tasks_for
from videodit.tracking import Logger
from videodit.tuning import Tuning


class RunSpec(Spec):
    dir: Path | str | None
    """A string for a folder in an object store."""

    @field_validator("dir", mode="before")
    @classmethod
    def _absolute(cls, path: object) -> Path | str | None:
        if path == "":
            raise ValueError("is empty: give a folder, or null for the default one")
        if path is None:
            return None
        return location(str(path)) if is_remote(str(path)) else Path(location(str(path)))


class ValidationSpec(Sampler):
    every: NonNegativeInt
    clips: PositiveInt
    videos: PositiveInt = 16
    seed: int
    loss_clips: NonNegativeInt = 0
    timesteps: tuple[Annotated[int, Field(gt=0, le=1000)], ...] = Field(
        default=(500,), min_length=1
    )
    fid_network: str | None = None
    fid_statistics: str | None = None

    @field_validator("fid_network", "fid_statistics")
    @classmethod
    def _absolute(cls, location: str | None) -> str | None:
        return None if location is None else absolute_if_present(location)

    @model_validator(mode="after")
    def _fid_has_both(self) -> Self:
        if (self.fid_network is None) != (self.fid_statistics is None):
            raise ValueError("validation.fid_network and validation.fid_statistics go together")
        return self

    def frechet(self, device: torch.device) -> Frechet | None:
        if self.fid_network is None or self.fid_statistics is None:
            return None
        return Frechet(self.fid_network, Path(self.fid_statistics), device)


class Config(Spec):
    seed: int
    resume: str
    """`auto`, `never`, or the location of a checkpoint or a run."""
    init_from: str | None = None
    run: RunSpec
    model: Annotated[SerializeAsAny[Family], BeforeValidator(component(Family))]
    task: Annotated[SerializeAsAny[Task], BeforeValidator(component(Task))]
    method: Annotated[SerializeAsAny[Method], BeforeValidator(component(Method))]
    precision: Annotated[SerializeAsAny[Recipe], BeforeValidator(component(Recipe))]
    adapter: Annotated[SerializeAsAny[Adapter], BeforeValidator(component(Adapter))] = NoAdapter()
    strategy: Annotated[SerializeAsAny[Plan], BeforeValidator(component(Plan))]
    logger: Annotated[SerializeAsAny[Logger], BeforeValidator(component(Logger))]
    roles: dict[str, RoleSpec] = Field(default={})
    trainer: TrainerSpec
    data: DataSpec
    optim: OptimSpec
    validation: ValidationSpec
    checkpoint: CheckpointSpec
    ema: EmaSpec = EmaSpec()
    slurm: SlurmSpec = SlurmSpec()
    log: LogSpec
    profile: ProfileSpec = ProfileSpec()
    callbacks: dict[str, dict[str, Any] | None]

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
    def tuning(self) -> Tuning:
        return Tuning(
            lora=self.adapter if isinstance(self.adapter, LoRA) else None,
            part=self.task.trained_part(self.model.inputs()),
            freeze=self.optim.freeze,
            untrained_base=self.model.starts_random() and not self.init_from,
        )

    @property
    def execution(self) -> Execution:
        trainer = self.trainer
        keeping = None if trainer.kept is None else Keeping(*trainer.kept)
        return Execution(keeping, trainer.compile, trainer.offload_weights)

    def role(self, name: str) -> "Config":
        """With that role's model, `init_from`, precision, adapter and optimizer."""
        return role_config(self, name)

    def loaded_experts(self, name: str) -> list[str]:
        """Of that role. One that this run leaves alone may be needed only to sample."""
        role = self.method.roles()[name]
        every = not role.trains if role.every_expert is None else role.every_expert
        samples = self.validation.every and (name == STUDENT or role.every_expert is None)
        return list(self.model.experts()) if every or samples else self.model.trained_experts()

    def tunings(self, name: str) -> dict[str, Tuning | None]:
        """For each of those: what of it trains, or None if it is frozen."""
        trained = self.model.trained_experts() if self.method.roles()[name].trains else []
        tuning = self.role(name).tuning
        return {e: tuning if e in trained else None for e in self.loaded_experts(name)}

    def start_alike(self, *names: str) -> bool:
        """Whether those roles have the same initial weights."""
        first, *others = [(c.model, c.init_from, c.adapter.merge) for c in map(self.role, names)]
        return all(other == first for other in others)

    def with_global_batch_size(self, size: int) -> Self:
        data = self.data.model_copy(update={"global_batch_size": size})
        return self.model_copy(update={"data": data})

    def with_sound(self, present: bool) -> Self:
        """Once it is known whether any training sample has sound."""
        if (model := self.model.with_sound(present)) is self.model:
            return self
        validation = self.validation.model_copy(update={} if present else {"audio_guidance": None})
        try:
            self.method.check_task(self.task, present)
        except ValueError as error:
            raise UserError(str(error)) from None
        return self.model_copy(update={"model": model, "validation": validation})

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)

    @field_validator("resume", mode="before")
    @classmethod
    def _word_or_location(cls, resume: object) -> str:
        word = {"true": "auto", "false": "never"}.get(str(resume).lower(), str(resume))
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
        if isinstance(info.data.get("strategy"), DistributedPlan):
            given = [
                n if isinstance(n := trainer.get(key), int) and n > 0 else None for key in keys
            ]
            gpus = 0 if trainer.get("accelerator") == "cpu" else torch.cuda.device_count()
            counts = fill_counts(given[0], given[1], gpus)
        return trainer | {k: n for k, n, fill in zip(keys, counts, is_open, strict=True) if fill}

    @model_validator(mode="after")
    def _model_fits(self) -> Self:
        self.model.check()
        inputs, experts = self.model.inputs(), self.model.experts()
        if not self.task.suits(inputs):
            raise ValueError(
                f"{self.model.origin()} was not built for task={self.task.label}: use "
                f"task={' or '.join(tasks_for(inputs))}, or another model.variant"
            )
        self.task.check(inputs)
        if self.validation.audio_guidance is not None and not self.model.geometry().latents.sound:
            raise ValueError("validation.audio_guidance is for a run with sound: remove it")
        self.method.check({expert: experts[expert] for expert in self.model.trained_experts()})
        self.method.check_task(self.task, bool(self.model.geometry().latents.sound))
        for name in self.roles:
            check_role(self, name)
        if self.validation.guidance_2 is not None and len(experts) == 1:
            raise ValueError("validation.guidance_2 is for a model with two experts: remove it")
        if self.validation.negative_prompt and not self.task.guides_by_text:
            raise ValueError(f"task={self.task.label} has no use for validation.negative_prompt")
        if self.task.needs.motion and 1 in self.data.all_buckets.lengths:
            raise ValueError(
                f"task={self.task.label} makes videos: use more than one of data.frames"
            )
        if self.validation.every and self.validation.is_guided and not self.task.can_be_guided:
            raise ValueError("validation.guidance needs some task.source_dropout: use guidance=1")
        if self.tuning.lora and self.precision.damping_rate(1.0, 1.0):
            raise ValueError("precision.damping moves weights that adapter=lora freezes: remove it")
        return self

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        self.data.check_shapes(self.model.geometry())
        if self.mesh_shape.context * self.mesh_shape.tensor > 1:
            self.model.check_split(self.mesh_shape, self.precision.block_size)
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
        self.precision.calibration(self.trainer.max_steps)
        if self.precision.changes_attention and self.mesh_shape.ring > 1:
            raise ValueError(
                "FP4 attention scales each row by its largest score, and no rank of a ring sees a "
                "whole row: use strategy.ulysses in place of strategy.ring"
            )
        if self.log.quantization_every and not isinstance(self.precision, LinearRecipe):
            raise ValueError("log.quantization_every needs a precision with quantized linears")
        if self.data.val and not self.validation.every:
            raise ValueError("data.val has no effect with validation.every=0: set only one of them")
        if self.validation.fid_network and not self.validation.every:
            raise ValueError("validation.fid_network has no effect with validation.every=0")
        if self.validation.tiled_decoding and self.model.pretrained is None:
            raise ValueError(
                "validation.tiled_decoding is for a real VAE, and nano's codec is none"
            )
        if self.validation.cache == "sen" and self.mesh_shape.data > 1:
            raise ValueError(
                "validation.cache=sen skips other passes for each clip, and ranks must run the "
                "same ones: use cfg or none"
            )
        if self.log.sample_keys and not self.log.every:
            raise ValueError("log.sample_keys has no effect with log.every=0: use log.every=1")
        return self

    @model_validator(mode="after")
    def _speed_and_memory_settings_agree(self) -> Self:
        trainer, roles = self.trainer, self.method.roles()
        if self.profile.steps and self.profile.skip >= trainer.max_steps:
            raise ValueError(f"profile.skip={self.profile.skip} leaves no step to record: lower it")
        if self.profile.changed("skip") and not self.profile.steps:
            raise ValueError("profile.skip has no effect without profile.steps")
        if self.mesh_shape.ring > 1 and (keys := trainer.changed("compile", "attention")):
            raise ValueError(f"strategy.ring has kernels of its own: remove trainer.{keys[0]}")
        packed = [n for n in roles if (lora := self.role(n).tuning.lora) and lora.base != "auto"]
        if (packed or trainer.changed("offload_weights")) and not self.strategy.holds_whole_weights:
            key = "adapter.base" if packed else "trainer.offload_weights"
            raise ValueError(f"{key} is for strategy=single or ddp, which hold whole weights")
        if any(isinstance(self.role(name).precision, LinearRecipe) for name in packed):
            raise ValueError(
                "adapter.base keeps the adapter apart from a rounded base, and this precision "
                "quantizes their sum: remove one of the two"
            )
        if trainer.offload_weights == "idle_expert" and len(self.model.experts()) == 1:
            raise ValueError("trainer.offload_weights=idle_expert needs two experts: use blocks")
        frozen = self.tuning.lora or self.tuning.part or self.tuning.freeze or len(roles) > 1
        if trainer.changed("offload_weights") and not (
            frozen or self.model.trained_experts() != list(self.model.experts())
        ):
            raise ValueError("trainer.offload_weights moves frozen weights: add adapter=lora")
        return self
