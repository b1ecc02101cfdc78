"""Wan as a diffusers pipeline."""

import json
from pathlib import Path
from typing import Any

from videodit.core.imports import quiet_import
from videodit.models.family import Inputs, SigmaWindow
from videodit.models.parts import copy_tokenizer
from videodit.models.wan.encoders import processor_settings
from videodit.models.wan.pipeline import HIGH, LOW, Pipeline


def index(model: str, experts: dict[str, SigmaWindow], inputs: Inputs, task: str) -> dict[str, Any]:
    """`model` is the transformer's class."""
    kind = "WanImageToVideoPipeline" if task in ("i2v", "flf2v") else "WanPipeline"
    found: dict[str, Any] = {
        "_class_name": "WanVACEPipeline" if inputs.control_branch else kind,
        "boundary_ratio": experts[HIGH][0] if LOW in experts else None,
        "vae": ("diffusers", "AutoencoderKLWan"),
        "text_encoder": ("transformers", "UMT5EncoderModel"),
        "tokenizer": ("transformers", "T5Tokenizer"),
    }
    if inputs.frames == "prefix":
        found["expand_timesteps"] = True
    if inputs.images:
        found["image_encoder"] = ("transformers", "CLIPVisionModel")
        found["image_processor"] = ("transformers", "CLIPImageProcessor")
    return found | dict.fromkeys(experts, ("diffusers", model))


def save_encoders(pipeline: Pipeline, folder: Path, with_clip: bool) -> None:
    with quiet_import():
        from diffusers import AutoencoderKLWan
        from transformers import CLIPVisionModel, UMT5EncoderModel

    pipeline.part("vae").save(folder / "vae", AutoencoderKLWan)
    copy_tokenizer(pipeline.vocabulary(), folder / "tokenizer")
    pipeline.part("text_encoder").save(folder / "text_encoder", UMT5EncoderModel)
    if with_clip:
        (clip := pipeline.part("image_encoder")).save(folder / "image_encoder", CLIPVisionModel)
        settings = processor_settings(pipeline, clip.config().get("image_size", 224))
        (folder / "image_processor").mkdir()
        (folder / "image_processor" / "preprocessor_config.json").write_text(json.dumps(settings))
