"""Wan's pretrained VAE, UMT5 and CLIP, used as diffusers' pipelines use them."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from videodit.core.batch import Conditions
from videodit.core.device import Compute
from videodit.core.imports import quiet_import
from videodit.core.shapes import LatentFormat
from videodit.models.parts import Part, load_tokenizer, tiling

TEXT_TOKENS, IMAGE_TOKENS = 512, 257


def vae_class() -> Any:
    with quiet_import():
        from diffusers import AutoencoderKLWan

    return AutoencoderKLWan


class WanVAE:
    """diffusers' `AutoencoderKLWan` as a `Codec`, which adds the normalisation that it lacks."""

    def __init__(self, vae: Any, latents: LatentFormat) -> None:
        self._vae, self._format = vae, latents

    @torch.no_grad()
    def encode(self, video: Tensor) -> Tensor:
        """Return the posterior's mean, as Wan's own code does, so that nothing is random."""
        return self._format.normalise(self._vae.encode(video).latent_dist.mode())

    @torch.no_grad()
    def decode(self, latents: Tensor, tiled: bool = False) -> Tensor:
        with tiling(self._vae, tiled):
            return self._vae.decode(self._format.denormalise(latents)).sample


class WanTokenizer:
    """UMT5's tokenizer, after the cleaning that diffusers' pipeline gives a prompt."""

    def __init__(self, vocabulary: Path) -> None:
        with quiet_import():
            from diffusers.pipelines.wan.pipeline_wan import prompt_clean

        self._clean = prompt_clean
        self._tokenizer = load_tokenizer(vocabulary)

    def __call__(self, caption: str, length: int = TEXT_TOKENS) -> Any:
        options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
        return self._tokenizer([self._clean(caption)], max_length=length, **options)

    def overflows(self, caption: str) -> bool:
        return bool(self(caption, TEXT_TOKENS + 1).attention_mask.all())


class WanTextEncoder:
    """UMT5, in the compute dtype."""

    def __init__(self, part: Part, vocabulary: Path, compute: Compute) -> None:
        with quiet_import():
            from transformers import UMT5EncoderModel

        self._tokenize = WanTokenizer(vocabulary)
        self._model, self._device = part.load_for(UMT5EncoderModel, compute), compute.device

    @torch.no_grad()
    def encode(self, caption: str) -> Conditions:
        """Return 512 rows whose padding is zeros, since the transformer attends to them all."""
        tokens = self._tokenize(caption).to(self._device)
        hidden = self._model(tokens.input_ids, tokens.attention_mask).last_hidden_state
        return {"text": hidden.float().masked_fill(tokens.attention_mask[..., None] == 0, 0.0)}


class WanImageEncoder:
    """CLIP's vision model in fp32, up to its last layer but one."""

    def __init__(self, part: Part, processor: dict[str, Any], device: torch.device) -> None:
        with quiet_import():
            from transformers import CLIPImageProcessorPil, CLIPVisionModel

        self._model = part.load(CLIPVisionModel, torch.float32).to(device)
        self._process = CLIPImageProcessorPil.from_dict(processor)

    @torch.no_grad()
    def encode(self, picture: Tensor) -> Tensor:
        inputs = self._process(
            picture.cpu().numpy(), input_data_format="channels_last", return_tensors="pt"
        )
        hidden = self._model(inputs.pixel_values.to(self._model.device), output_hidden_states=True)
        return hidden.hidden_states[-2]
