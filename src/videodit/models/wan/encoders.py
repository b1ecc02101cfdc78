"""Wan's pretrained video VAE and UMT5 text encoder, used as `WanPipeline` uses them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from videodit.core.batch import Conditions
from videodit.core.device import Compute
from videodit.core.imports import quiet_import
from videodit.core.shapes import LatentFormat
from videodit.models.pipeline_folder import PipelineFolder

TEXT_TOKENS = 512


def latent_format(folder: PipelineFolder) -> LatentFormat:
    vae, transformer = (folder.config(f"{name}/config.json") for name in ("vae", "transformer"))
    return LatentFormat(
        channels=vae["z_dim"],
        frames_per_latent=vae.get("scale_factor_temporal", 4),
        pixels_per_latent=vae.get("scale_factor_spatial", 8),
        text_tokens=TEXT_TOKENS,
        text_width=transformer["text_dim"],
        mean=tuple(vae["latents_mean"]),
        std=tuple(vae["latents_std"]),
    )


class WanVAE:
    """In fp32. The VAE neither normalises its latents nor undoes that, so both happen here."""

    def __init__(self, folder: PipelineFolder, device: torch.device) -> None:
        with quiet_import():
            from diffusers import AutoencoderKLWan

        self._vae = _load(AutoencoderKLWan, folder, "vae").to(device)
        self._format = latent_format(folder)

    @torch.no_grad()
    def encode(self, video: Tensor) -> Tensor:
        """The posterior's mean, as Wan's own code takes it: no randomness."""
        return self._format.normalise(self._vae.encode(video).latent_dist.mode())

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        return self._vae.decode(self._format.denormalise(latents)).sample


class WanTokenizer:
    def __init__(self, folder: PipelineFolder) -> None:
        with quiet_import():
            from diffusers.pipelines.wan.pipeline_wan import prompt_clean
            from transformers import AutoTokenizer

        self._clean = prompt_clean
        self._tokenizer = AutoTokenizer.from_pretrained(folder.tokenizer())

    def __call__(self, caption: str, length: int = TEXT_TOKENS) -> Any:
        options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
        return self._tokenizer([self._clean(caption)], max_length=length, **options)

    def overflows(self, caption: str) -> bool:
        return bool(self(caption, TEXT_TOKENS + 1).attention_mask.all())


class WanTextEncoder:
    def __init__(self, folder: PipelineFolder, compute: Compute) -> None:
        with quiet_import():
            from transformers import UMT5EncoderModel

        self._tokenize = WanTokenizer(folder)
        self._model = _load(UMT5EncoderModel, folder, "text_encoder", dtype=compute.dtype)
        self._model.to(compute.device)

    @torch.no_grad()
    def encode(self, caption: str) -> Conditions:
        """The transformer attends to all 512 rows without a mask, so padding must be zeros."""
        tokens = self._tokenize(caption).to(self._model.device)
        hidden = self._model(tokens.input_ids, tokens.attention_mask).last_hidden_state
        return {"text": hidden.float().masked_fill(tokens.attention_mask[..., None] == 0, 0.0)}


def _load(model_class: Any, folder: PipelineFolder, name: str, **options: Any) -> Any:
    path = folder.weight_files(name)[0].parent
    with _no_progress_bars():
        model, report = model_class.from_pretrained(
            path, use_safetensors=True, output_loading_info=True, **options
        )
    if missing := sorted(report["missing_keys"]):
        raise folder.error(f"lacks the tensor {missing[0]} in {name}/: download it again")
    return model.eval().requires_grad_(False)


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()
