"""Refusing settings of different sections that do not go together, or would have no effect."""

from typing import TYPE_CHECKING

from videodit.config.roles import check_role
from videodit.quant.recipe import LinearRecipe
from videodit.tasks import tasks_for

if TYPE_CHECKING:
    from videodit.config.specs import Config


def check_model(config: "Config") -> None:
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
        check_role(config, name)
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
    if config.trainable.lora and config.precision.damping_rate(1.0, 1.0):
        raise ValueError("precision.damping moves weights that adapter=lora freezes: remove it")


def check_sections(config: "Config") -> None:
    """Raise ValueError if the data, precision, validation and logging settings conflict."""
    config.data.check_shapes(config.model.geometry())
    if config.mesh_shape.context * config.mesh_shape.tensor > 1:
        config.model.check_split(config.mesh_shape, config.precision.block_size)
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
    if config.log.quantization_every and not isinstance(config.precision, LinearRecipe):
        raise ValueError("log.quantization_every needs a precision with quantized linears")
    if config.data.val and not config.validation.every:
        raise ValueError("data.val has no effect with validation.every=0: set only one of them")
    if config.validation.fid_network and not config.validation.every:
        raise ValueError("validation.fid_network has no effect with validation.every=0")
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


def check_length(config: "Config") -> None:
    """Raise ValueError if the run is too short for something that starts at a later step."""
    if config.precision.dense_steps(config.trainer.max_steps) >= config.trainer.max_steps:
        raise ValueError(
            f"precision.start={config.precision.start} leaves none of the "
            f"trainer.max_steps={config.trainer.max_steps} steps quantized: lower it"
        )
    config.precision.calibration(config.trainer.max_steps)
    if config.profile.steps and config.profile.skip >= config.trainer.max_steps:
        raise ValueError(f"profile.skip={config.profile.skip} leaves no step to record: lower it")


def check_execution(config: "Config") -> None:
    """Raise ValueError if profiling, offloading or a packed base does not suit the run."""
    trainer, roles = config.trainer, config.method.roles()
    if config.profile.changed("skip") and not config.profile.steps:
        raise ValueError("profile.skip has no effect without profile.steps")
    if config.mesh_shape.ring > 1 and (keys := trainer.changed("compile", "attention")):
        raise ValueError(f"strategy.ring has kernels of its own: remove trainer.{keys[0]}")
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
    if is_partitioned and getattr(config.precision, "fused_scales", False):
        raise ValueError(
            "precision.fused_scales reads several layers' weights at once, and ZeRO stage 3 "
            "gathers one at a time: use strategy.stage=2 or strategy=fsdp"
        )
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
