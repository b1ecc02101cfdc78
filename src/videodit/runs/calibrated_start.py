"""Refusing a run that would lose the calibration of the model that it starts from."""

import json
import shlex

from videodit.assembly import meta_model
from videodit.config.overrides import quoted_text
from videodit.config.specs import Config
from videodit.core.errors import UserError
from videodit.methods.method import STUDENT
from videodit.quant import NVFP4QAT
from videodit.runs.record import Record

_LAYER_KEYS = (
    "layers", "include", "exclude", "first_blocks", "last_blocks", "edge_precision", "fp8_layers",
)  # fmt: skip


def check_calibrated_start(config: Config, record: Record) -> None:
    """Raise UserError unless the run's first forward pass would be the calibrated model's."""
    recipe, family, start = config.precision, config.model, f"init_from={config.init_from}"
    saved = record.config["precision"]
    if "NVFP4" not in saved["_target_"]:
        kind = "INT8" if "Int8" in saved["_target_"] else "FP8"
        raise UserError(f"{start} is calibrated for {kind}: start from the model it was made of")
    if not isinstance(recipe, NVFP4QAT) or recipe.dense_steps(config.trainer.max_steps):
        raise UserError(
            f"{start} is calibrated, which dense steps would undo: use precision=nvfp4_qat "
            "precision.start=0"
        )
    theirs = recipe.model_copy(update={key: saved.get(key) for key in _LAYER_KEYS})
    for expert in family.experts():
        own, other = (meta_model(family, each, expert)[1] for each in (recipe, theirs))
        if (own.gemms.keys(), own.nvfp4_layers.keys()) != (
            other.gemms.keys(),
            other.nvfp4_layers.keys(),
        ):
            keys = [key for key in _LAYER_KEYS if getattr(recipe, key) != saved.get(key)]
            fix = " ".join(_override(key, saved.get(key)) for key in keys)
            raise UserError(f"{start} is calibrated for other layers: use {fix}")
    if recipe.fused_scales != (fused := saved.get("fused_scales", False)):
        fix = _override("fused_scales", fused)
        raise UserError(f"{start} is calibrated for other global scales: use {fix}")
    if family.trained_experts() != list(family.experts()):
        raise UserError(
            f"{start} is calibrated: train all of its experts, which keeps their scales"
        )
    lora = config.trainable.lora
    if config.adapter.merge or (lora and lora.init_from):
        raise UserError(
            f"{start} is calibrated, so a LoRA for its base no longer fits it: give that to "
            "`videodit quantize` as --lora"
        )
    for name in config.method.roles():
        if name != STUDENT and config.role(name).init_from == config.init_from:
            raise UserError(
                f"the {name} would start from the rounded weights of {start}: name the dense model "
                f"in roles.{name}.init_from, as a run or as `model` for the pretrained one"
            )
    check_layout(config)


def _override(key: str, value: object) -> str:
    """Return a setting of the precision as it is typed in a shell."""
    text = quoted_text(value) if isinstance(value, str) else json.dumps(value)
    return shlex.quote(f"precision.{key}={text}")


def check_layout(config: Config) -> None:
    if config.mesh_shape.tensor > 1:
        raise UserError("a calibrated model's scales are not split: remove strategy.tensor")
