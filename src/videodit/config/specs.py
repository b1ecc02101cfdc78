"""The whole config. The YAML files in `configs/hydra` explain each key and its default."""

import inspect
import math
from collections.abc import Iterable
from typing import Annotated, Any, Self

import torch
import yaml
from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from torch.optim import AdamW, Optimizer

from videodit.cluster.placement import fill_counts
from videodit.config.messages import explain_validation
from videodit.config.sections import (
    COMMON_OPTIONS,
    CheckpointSpec,
    EmaSpec,
    LogSpec,
    OptimSettings,
    ProfileSpec,
    RunSpec,
    SlurmSpec,
    TrainerSpec,
)
from videodit.config.targets import component, target_class
from videodit.config.validation import ValidationSpec
from videodit.core.errors import UserError, redact_urls
from videodit.core.shapes import ClipShape
from videodit.core.spec import Spec, flatten, merged, steps_until
from videodit.data.rules import DataSettings
from videodit.data.spec import DataSpec
from videodit.files.paths import location
from videodit.lora import Adapter, LoRA, NoAdapter
from videodit.methods import Method
from videodit.methods.method import STUDENT, TEACHER
from videodit.models import vision_language
from videodit.models.blocks.activation_checkpointing import SavedActivations
from videodit.models.blocks.wrap import BlockWrapper
from videodit.models.family import Family
from videodit.models.sparse.vsa import sparsity_at
from videodit.models.trainable import Trainable
from videodit.optim import lr_factor
from videodit.parallel import Strategy
from videodit.parallel.mesh import MeshShape
from videodit.parallel.strategy import DistributedStrategy
from videodit.quant import Dense, Recipe
from videodit.quant.recipe import LinearRecipe
from videodit.tasks import Task, tasks_for
from videodit.tracking import AnyLightningLogger, Logger

_OWN_WEIGHTS = "model"
"""The value of a role's `init_from` that means the weights which its `model` section brings."""
_SPARSITY_RAMP = 0.25
_BASE_CLASSES: dict[str, Any] = {"model": Family, "precision": Recipe, "adapter": Adapter}


class RoleSpec(Spec):
    """How one role differs from its default.

    Each section holds changes to the default or, with a `_target_`, a whole new section.
    """

    init_from: str | None = None
    model: dict[str, Any] | None = None
    precision: dict[str, Any] | None = None
    adapter: dict[str, Any] | None = None
    optim: dict[str, Any] | None = None

    @field_validator("init_from")
    @classmethod
    def _location(cls, path: str | None) -> str | None:
        return path if path in (None, _OWN_WEIGHTS) else location(str(path))


class OptimSpec(OptimSettings):
    """The `optim` section, checked against the optimizer class that it names."""

    def build(self, groups: list[dict[str, Any]]) -> Optimizer:
        return self._class()(groups, **self._arguments())

    def lr_at(self, step: int, max_steps: int, batch_size: int) -> float:
        """Return the learning rate of a step, counted from 1."""
        warmup, decay = steps_until(self.warmup_steps, max_steps), self.decay_fraction or 0.0
        factor = lr_factor(step, max_steps, warmup, decay, self.schedule, self.final_lr_ratio)
        return self.peak_lr(batch_size) * factor

    def peak_lr(self, batch_size: int) -> float:
        """Return the learning rate after warm-up, scaled for this global batch size."""
        lr = self.relative_lr if self.fixed_codes is True else self.lr
        return lr * batch_size ** {"none": 0, "linear": 1, "sqrt": 0.5}[self.scale_lr]

    @model_validator(mode="after")
    def _the_optimizer_takes_them(self) -> Self:
        taken = inspect.signature(self._class()).parameters
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in taken.values())
        unknown = sorted(self._arguments().keys() - taken.keys())
        if unknown and not takes_any:
            key = unknown[0]
            fix = f"optim.options.{key}" if key in self.options else f"it with optim.{key}=null"
            raise ValueError(f"optim._target_={self.target} takes no {key}: remove {fix}")
        if self._class() is AdamW and self.betas and len(self.betas) != 2:
            raise ValueError("optim.betas should be two numbers")
        return self

    def _class(self) -> Any:
        return target_class({"_target_": self.target}, Optimizer)

    def _arguments(self) -> dict[str, Any]:
        common = {key: getattr(self, key) for key in COMMON_OPTIONS}
        fused = {"fused": True} if self._class() is AdamW else {}
        return fused | {k: v for k, v in common.items() if v is not None} | self.options


def _logger(section: object) -> object:
    """Validate the `logger` section, which names one of our choices or a Lightning logger."""
    if isinstance(section, Logger):
        return section
    if issubclass(target_class(section, object, "Logger"), Logger):
        return component(Logger)(section)
    # Late, since Lightning takes seconds to import and most commands do not need it.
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
        """Whether the teacher samples videos for prompts of `data.train`. The data decides."""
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
            needs_held_out=self.validation.keep_best is True,
            negative_prompt=self.validation.negative_prompt,
            samples_with_guidance=self.validation.is_guided,
        )

    @property
    def trainable(self) -> Trainable:
        return Trainable(
            lora=self.adapter if isinstance(self.adapter, LoRA) else None,
            part=self.task.trained_part(self.model.inputs()),
            freeze=self.optim.freeze,
            fixed_codes=self.optim.fixed_codes is True,
            untrained_base=self.model.starts_random() and not self.init_from,
        )

    @property
    def block_wrapper(self) -> BlockWrapper:
        trainer = self.trainer
        saved = None if trainer.kept is None else SavedActivations(*trainer.kept)
        compiles, kernel = trainer.compile is True, trainer.sparse_attention
        return BlockWrapper(saved, compiles, trainer.offload_weights, sparse_kernel=kernel)

    @property
    def lora_rounding(self) -> str | None:
        """`adapter.rounding`, if the run has a LoRA."""
        return self.adapter.rounding if isinstance(self.adapter, LoRA) else None

    @property
    def dense_steps(self) -> int:
        """How many steps train before quantization begins, which may be all of them."""
        steps = self.trainer.max_steps
        return steps if self.lora_rounding == "after" else self.precision.steps_before_qat(steps)

    def preview_passes(self, clips: int) -> int:
        """Return how many forward passes a rank takes to sample so many clips."""
        sampler = self.validation
        return math.ceil(clips / self.mesh_shape.data) * sampler.steps * (1 + sampler.is_guided)

    @property
    def judge(self) -> str | None:
        """The Hub id or folder of the vision-language model that scores samples, or None.

        It is `validation.judge`, with `auto` resolved: only a pretrained model gets the default.
        """
        if self.validation.judge == "auto":
            return vision_language.DEFAULT if self.model.pretrained else None
        return self.validation.judge

    def preview_steps(self, clips: int) -> list[int]:
        """Return the validations that sample so many clips, within `validation.preview_share`."""
        last, every = self.trainer.max_steps, self.validation.every
        steps = [*range(0, last, every), last] if every else []
        if (share := self.validation.preview_share) is None:
            return steps
        # A sample's step is the work of at least three passes.
        budget = share / (1 - share) * 3 * last * self.micro_batches * self.data.batch_size
        if (count := max(1, int(budget / self.preview_passes(clips)))) >= len(steps):
            return steps
        return [steps[round(n * (len(steps) - 1) / count)] for n in range(1, count + 1)]

    def sparsity_at(self, step: int) -> float:
        """Return the share of tiles that the student skips in a step of training."""
        if (sparse := self.model.sparse_attention()) is None:
            return 0.0
        by_default = 0 if self.method.shortens_sampling else _SPARSITY_RAMP
        ramp = by_default if sparse.ramp == "auto" else sparse.ramp
        return sparsity_at(step, sparse.share, steps_until(ramp, self.trainer.max_steps))

    def role(self, name: str) -> Self:
        """Return the config with a role's own model, weights, precision, adapter and optimizer."""
        if name == STUDENT:
            return self
        role, given = self.method.roles()[name], self.roles.get(name, RoleSpec())
        start = self.role(role.starts_as) if role.starts_as else self
        init_from = start.init_from if role.starts_as else None
        if given.init_from:
            init_from = None if given.init_from == _OWN_WEIGHTS else given.init_from
        elif given.model:  # another model's weights are not those of the run that init_from names
            init_from = None

        adapter: Adapter = NoAdapter(merge=start.adapter.merge)
        if role.trains and isinstance(self.adapter, LoRA):
            own_start = {"init_from": ()} if role.starts_as else {}
            adapter = self.adapter.model_copy(
                update={"merge": adapter.merge, "rounding": "auto"} | own_start
            )
        precision = self.precision if role.quantized else Dense(_target_="videodit.quant.Dense")
        sections: dict[str, Spec] = {
            "model": start.model.attending_to_all(),
            "precision": precision,
            "adapter": adapter,
            "optim": self.optim.model_copy(update={"fixed_codes": "auto"}),  # the student's alone
        }
        for key, default in sections.items():
            if changes := getattr(given, key):
                sections[key] = _changed(f"roles.{name}", key, default, changes)
        return self.model_copy(update={"init_from": init_from, **sections})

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
        roles = map(self.role, names)
        first, *others = [(c.model.attending_to_all(), c.init_from, c.adapter.merge) for c in roles]
        return all(other == first for other in others)

    def with_global_batch_size(self, size: int) -> Self:
        data = self.data.model_copy(update={"global_batch_size": size})
        return self.model_copy(update={"data": data})

    def with_epochs_of(self, samples: float, batch: int) -> Self:
        """Return the config whose steps are `trainer.epochs` passes over so many samples."""
        if not (epochs := self.trainer.epochs):
            return self
        steps = math.ceil(round(epochs * samples / batch, 6))
        trainer = self.trainer.model_copy(update={"max_steps": max(1, steps)})
        config = self.model_copy(update={"trainer": trainer})
        try:
            _check_length(config)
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
        _check_model(self)
        _check_sections(self)
        _check_execution(self)
        if not self.trainer.epochs:
            _check_length(self)
        return self


def _changed(prefix: str, key: str, default: Spec, changes: dict[str, Any]) -> Spec:
    """Return the section `key` with `changes` applied to its default, checked by its class."""
    settings = default.model_dump(mode="json")
    if "_target_" in changes and key != "optim":
        settings = {"merge": settings["merge"]} if key == "adapter" else {}
        changes = {k: v for k, v in changes.items() if not (k == "merge" and v == [])}
    settings = merged(settings, changes)
    try:
        if key == "optim":
            return OptimSpec.model_validate(settings)
        return component(_BASE_CLASSES[key])(settings)
    except ValidationError as error:
        lines = explain_validation(error, flatten(settings)).split("\n")
        raise ValueError("\n".join(f"{prefix}.{key}: {line}" for line in lines)) from None


def _check_model(config: Config) -> None:
    """Raise ValueError if the task, method, roles or validation do not suit the model."""
    config.model.check()
    inputs, experts = config.model.inputs(), config.model.experts()
    if not config.task.suits(inputs):
        raise ValueError(
            f"{config.model.origin()} was not built for task={config.task.label}: use "
            f"task={' or '.join(tasks_for(inputs))}, or another model.variant"
        )
    config.task.check(inputs)
    if config.validation.audio_guidance is not None and not config.model.geometry().latents.sound:
        raise ValueError("validation.audio_guidance is for a run with sound: remove it")
    config.method.check({expert: experts[expert] for expert in config.model.trained_experts()})
    config.method.check_task(config.task, bool(config.model.geometry().latents.sound))
    for name in config.roles:
        _check_role(config, name)
    if config.validation.guidance_2 is not None and len(experts) == 1:
        raise ValueError("validation.guidance_2 is for a model with two experts: remove it")
    if config.validation.negative_prompt and not config.task.guides_by_text:
        raise ValueError(f"task={config.task.label} has no use for validation.negative_prompt")
    if config.task.needs.motion and 1 in config.data.all_buckets.lengths:
        raise ValueError(f"task={config.task.label} makes videos: use more than one of data.frames")
    if config.validation.every and config.validation.is_guided and not config.task.can_be_guided:
        raise ValueError("validation.guidance needs some task.source_dropout: use guidance=1")
    if getattr(config.method, "preservation_weight", 0) and not config.trainable.lora:
        raise ValueError("method.preservation_weight compares with a LoRA's base: add adapter=lora")
    if config.trainable.lora and True in (config.optim.fixed_codes, config.validation.keep_best):
        key = "optim.fixed_codes" if config.trainable.fixed_codes else "validation.keep_best"
        raise ValueError(f"{key} is for a run without adapter=lora: remove one of the two")
    if config.method.shortens_sampling and config.validation.keep_best is True:
        raise ValueError(
            "no held-out error can judge a few-step model: remove validation.keep_best"
        )
    if config.trainable.lora and config.precision.damping_rate(1.0, 1.0):
        raise ValueError("precision.damping moves weights that adapter=lora freezes: remove it")


def _check_sections(config: Config) -> None:
    """Raise ValueError if the data, precision, validation and logging settings conflict."""
    config.data.check_shapes(config.model.geometry())
    if config.mesh_shape.context * config.mesh_shape.tensor > 1:
        for role in map(config.role, config.method.roles()):
            role.model.check_split(config.mesh_shape, role.precision.block_size)
    if config.global_batch_size % config.batch_across_ranks:
        raise ValueError(
            f"data.global_batch_size={config.global_batch_size} is not a whole number of "
            f"batches: use a multiple of {config.batch_across_ranks}"
        )
    if config.precision.changes_attention and config.mesh_shape.ring > 1:
        raise ValueError(
            "FP4 attention scales each row by its largest score, and no rank of a ring sees a "
            "whole row: use strategy.ulysses in place of strategy.ring"
        )
    _check_sparsity(config)
    if config.log.quantization_every:
        config.precision.check_diagnostics()
    if config.data.val and not config.validation.every:
        raise ValueError("data.val has no effect with validation.every=0: set only one of them")
    if config.validation.fid_network and not config.validation.every:
        raise ValueError("validation.fid_network has no effect with validation.every=0")
    if config.validation.judge not in (None, "auto") and not config.validation.every:
        raise ValueError("validation.judge has no effect with validation.every=0")
    if config.validation.tiled_decoding and config.model.pretrained is None:
        raise ValueError("validation.tiled_decoding is for a pretrained model's VAE: remove it")
    if config.validation.under(config.precision) != config.validation:
        key = config.validation.changed("dense_first_steps", "dense_last_steps")[0]
        raise ValueError(
            f"validation.{key} has no effect, since this precision has no linear with NVFP4 "
            "inputs: remove it"
        )
    if config.data.offload_text_encoder and config.model.pretrained is None:
        raise ValueError("data.offload_text_encoder is for a pretrained model's: remove it")
    if config.validation.cache == "sen" and config.mesh_shape.data > 1:
        raise ValueError(
            "validation.cache=sen skips other passes for each clip, and ranks must run the "
            "same ones: use cfg or none"
        )
    if config.log.sample_keys and not config.log.every:
        raise ValueError("log.sample_keys has no effect with log.every=0: use log.every=1")


def _check_sparsity(config: Config) -> None:
    """Raise ValueError if sparse attention meets what it cannot work with."""
    roles = [config.role(name) for name in config.method.roles()]
    sparse = [(role, found) for role in roles if (found := role.model.sparse_attention())]
    if config.trainer.changed("sparse_attention") and not any(own.share for _, own in sparse):
        raise ValueError("trainer.sparse_attention has no effect without model.sparsity")
    if sparse and config.mesh_shape.ring > 1:
        raise ValueError(
            "sparse attention chooses among all of a clip's tiles, and no rank of a ring has them: "
            "use strategy.ulysses in place of strategy.ring"
        )
    if any(own.share and role.precision.changes_attention for role, own in sparse):
        raise ValueError(
            "FP4 attention has no sparse kernel: use precision=nvfp4_qat, or model.sparsity=0"
        )


def _check_length(config: Config) -> None:
    """Raise ValueError if the run is too short for something that starts at a later step."""
    if config.precision.steps_before_qat(config.trainer.max_steps) >= config.trainer.max_steps:
        raise ValueError(
            f"precision.start={config.precision.start} leaves none of the "
            f"trainer.max_steps={config.trainer.max_steps} steps quantized: lower it"
        )
    config.precision.static_scale_steps(config.trainer.max_steps)
    sparse = config.model.sparse_attention()
    if sparse and config.sparsity_at(config.trainer.max_steps) != sparse.share:
        raise ValueError(
            f"model.sparsity_ramp={sparse.ramp} ends after trainer.max_steps="
            f"{config.trainer.max_steps}, so no step would train as the model is served: lower it"
        )
    if config.profile.steps and config.profile.skip >= config.trainer.max_steps:
        raise ValueError(f"profile.skip={config.profile.skip} leaves no step to record: lower it")


def _check_execution(config: Config) -> None:
    """Raise ValueError if profiling, offloading or a packed base does not suit the run."""
    trainer, roles = config.trainer, config.method.roles()
    if config.profile.changed("skip") and not config.profile.steps:
        raise ValueError("profile.skip has no effect without profile.steps")
    if config.mesh_shape.ring > 1 and (trainer.compile is True or trainer.changed("attention")):
        key = "compile" if trainer.compile is True else "attention"
        raise ValueError(f"strategy.ring has kernels of its own: remove trainer.{key}")
    packed = [n for n in roles if (lora := config.role(n).trainable.lora) and lora.base != "auto"]
    if (packed or trainer.changed("offload_weights")) and not config.strategy.holds_whole_weights:
        key = "adapter.base" if packed else "trainer.offload_weights"
        raise ValueError(f"{key} is for strategy=single or ddp, which hold whole weights")
    if any(isinstance(config.role(name).precision, LinearRecipe) for name in packed):
        raise ValueError(
            "adapter.base keeps the adapter apart from a rounded base, and this precision "
            "quantizes their sum: remove one of the two"
        )
    is_partitioned = getattr(config.strategy, "stage", None) == 3
    if is_partitioned and getattr(config.method, "preservation_weight", 0):
        raise ValueError(
            "method.preservation_weight takes gradients through the model twice, which ZeRO stage "
            "3 cannot: use strategy.stage=2 or strategy=fsdp"
        )
    if trainer.offload_weights == "idle_expert" and len(config.model.experts()) == 1:
        raise ValueError("trainer.offload_weights=idle_expert needs two experts: use blocks")
    has_frozen_weights = (
        config.trainable.lora or config.trainable.part or config.trainable.freeze or len(roles) > 1
    )
    if trainer.changed("offload_weights") and not (
        has_frozen_weights or config.model.trained_experts() != list(config.model.experts())
    ):
        raise ValueError("trainer.offload_weights moves frozen weights: add adapter=lora")


def _check_role(config: Config, name: str) -> None:
    """Raise ValueError if the role's settings are wrong or would have no effect.

    It reads none of a model's files, which a machine that only samples may lack.
    """
    key, given = f"roles.{name}", config.roles[name]
    if name == STUDENT:
        raise ValueError(f"{key} is what the rest of the config sets: remove it")
    if (role := config.method.roles().get(name)) is None:
        fix = "use method=dmd2"
        if name == "teacher":
            fix += ", or set method.teacher_weight"
        raise ValueError(f"{key} has no effect, since this method has no {name}: {fix}")
    own = config.role(name)
    if own_keys := [
        k for k in own.optim.changed("fixed_codes", "relative_lr") if k in (given.optim or ())
    ]:
        raise ValueError(
            f"optim.{own_keys[0]} is for the student: remove {key}.optim.{own_keys[0]}"
        )
    if not role.trains and (given.optim or isinstance(own.adapter, LoRA)):
        fix = f"remove {key}.optim" if given.optim else f"give the file as {key}.adapter.merge"
        raise ValueError(f"the {name} does not train: {fix}")
    if given.precision:
        recipe = own.precision
        if recipe.start or recipe.damping_rate(1.0, 1.0) or recipe.static_scale_steps(2**31):
            raise ValueError(f"{key}.precision cannot have a start, damping or static scales")
        if recipe.compute_dtype not in ("auto", config.precision.compute_dtype):
            raise ValueError("all roles share one compute dtype: set precision.compute_dtype")
        if recipe.changes_attention and config.mesh_shape.ring > 1:
            raise ValueError(f"{key}.precision has FP4 attention: use strategy.ulysses, not ring")
