"""Wan's pretrained VAE, UMT5 and CLIP, used as diffusers' pipelines use them."""

from typing import Any

import torch
from torch import Tensor

from videodit.core.batch import Conditions
from videodit.core.device import Compute
from videodit.core.imports import quiet_import
from videodit.core.shapes import LatentFormat
from videodit.models.parts import tiling
from videodit.models.wan.pipeline import HIGH, Pipeline

TEXT_TOKENS, IMAGE_TOKENS = 512, 257


def latent_format(pipeline: Pipeline) -> LatentFormat:
    vae = pipeline.config("vae")
    return LatentFormat(
        channels=vae["z_dim"],
        frames_per_latent=vae.get("scale_factor_temporal", 4),
        pixels_per_latent=vae.get("scale_factor_spatial", 8),
        text_tokens=TEXT_TOKENS,
        text_width=pipeline.config(HIGH)["text_dim"],
        mean=tuple(vae["latents_mean"]),
        std=tuple(vae["latents_std"]),
    )


class WanVAE:
    """In fp32. The VAE neither normalises its latents nor undoes that, so both happen here."""

    def __init__(self, pipeline: Pipeline, device: torch.device | None) -> None:
        """With no device, it reads no weights."""
        with quiet_import():
            from diffusers import AutoencoderKLWan

        self._format = latent_format(pipeline)
        if device is None:
            self._vae = AutoencoderKLWan.from_config(pipeline.config("vae"))
            return
        pipeline.check_config("vae")
        self._vae = pipeline.part("vae").load(AutoencoderKLWan, torch.float32).to(device)

    @torch.no_grad()
    def encode(self, video: Tensor) -> Tensor:
        """The posterior's mean, as Wan's own code takes it: no randomness."""
        return self._format.normalise(self._vae.encode(video).latent_dist.mode())

    @torch.no_grad()
    def decode(self, latents: Tensor, tiled: bool = False) -> Tensor:
        with tiling(self._vae, tiled):
            return self._vae.decode(self._format.denormalise(latents)).sample


class WanTokenizer:
    def __init__(self, pipeline: Pipeline) -> None:
        with quiet_import():
            from diffusers.pipelines.wan.pipeline_wan import prompt_clean
            from transformers import AutoTokenizer

        self._clean = prompt_clean
        self._tokenizer = AutoTokenizer.from_pretrained(pipeline.vocabulary().parent)

    def __call__(self, caption: str, length: int = TEXT_TOKENS) -> Any:
        options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
        return self._tokenizer([self._clean(caption)], max_length=length, **options)

    def overflows(self, caption: str) -> bool:
        return bool(self(caption, TEXT_TOKENS + 1).attention_mask.all())


class WanTextEncoder:
    def __init__(self, pipeline: Pipeline, compute: Compute) -> None:
        with quiet_import():
            from transformers import UMT5EncoderModel

        self._tokenize = WanTokenizer(pipeline)
        self._model = pipeline.part("text_encoder").load(UMT5EncoderModel, compute.dtype)
        self._model.to(compute.device)

    @torch.no_grad()
    def encode(self, caption: str) -> Conditions:
        """The transformer attends to all 512 rows without a mask, so padding must be zeros."""
        tokens = self._tokenize(caption).to(self._model.device)
        hidden = self._model(tokens.input_ids, tokens.attention_mask).last_hidden_state
        return {"text": hidden.float().masked_fill(tokens.attention_mask[..., None] == 0, 0.0)}


def processor_settings(pipeline: Pipeline, side: int) -> dict[str, Any]:
    uncropped = {"size": {"height": side, "width": side}, "do_center_crop": False}
    return pipeline.image_processor() or uncropped


class WanImageEncoder:
    def __init__(self, pipeline: Pipeline, device: torch.device) -> None:
        with quiet_import():
            from transformers import CLIPImageProcessorPil, CLIPVisionModel

        self._model = pipeline.part("image_encoder").load(CLIPVisionModel, torch.float32).to(device)
        settings = processor_settings(pipeline, self._model.config.image_size)
        self._process = CLIPImageProcessorPil.from_dict(settings)

    @torch.no_grad()
    def encode(self, picture: Tensor) -> Tensor:
        inputs = self._process(
            picture.cpu().numpy(), input_data_format="channels_last", return_tensors="pt"
        )
        hidden = self._model(inputs.pixel_values.to(self._model.device), output_hidden_states=True)
        return hidden.hidden_states[-2]
