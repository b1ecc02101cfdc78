"""LTX-2's pretrained VAEs, vocoder, Gemma and connectors, used as diffusers' pipeline uses them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.core.batch import Conditions, Sound
from videodit.core.device import Compute
from videodit.core.imports import quiet_import
from videodit.models.parts import Part, load_tokenizer, tiling

_WINDOW = 1024
_FLOOR = 1e-5

TEXT_TOKENS = 1024
VIDEO_VAE = "AutoencoderKLLTX2Video"
_TILE_STRIDE = 448  # pixels, of tiles of 512
GEMMA_CLASSES = {
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
}


class VideoVAE:
    """diffusers' `AutoencoderKLLTX2Video` as a `Codec`, which adds the normalisation it lacks."""

    def __init__(self, vae: Any) -> None:
        self._vae = vae
        self._mean = vae.latents_mean.view(-1, 1, 1, 1)
        self._std = vae.latents_std.view(-1, 1, 1, 1) / vae.config.scaling_factor

    @torch.no_grad()
    def encode(self, video: Tensor) -> Tensor:
        return (self._vae.encode(video).latent_dist.mode() - self._mean) / self._std

    @torch.no_grad()
    def decode(self, latents: Tensor, tiled: bool = False) -> Tensor:
        clean = latents.new_zeros(len(latents)) if self._vae.config.timestep_conditioning else None
        scale = self._vae.spatial_compression_ratio
        for side, size in zip(("height", "width"), latents.shape[-2:], strict=True):
            # The decoder pads by reflection, which a last tile of one latent would not survive.
            stride = next(n for n in range(_TILE_STRIDE // scale, 0, -1) if size % n != 1)
            setattr(self._vae, f"tile_sample_stride_{side}", stride * scale)
        with tiling(self._vae, tiled):
            return self._vae.decode(latents * self._std + self._mean, clean).sample


class AudioVAE:
    """The audio VAE in fp32, with the mel front end before it and the vocoder after it."""

    def __init__(self, vae: Part, vocoder: Part, device: torch.device) -> None:
        self._vae = vae.load(diffusers_class("AutoencoderKLLTX2Audio"), torch.float32).to(device)
        config = self._vae.config
        kind = "LTX2VocoderWithBWE" if "bwe_hidden_channels" in vocoder.config() else "LTX2Vocoder"
        self._vocoder = vocoder.load(diffusers_class(kind), torch.float32).to(device)
        self._mel = Mel(config.sample_rate, config.mel_hop_length, config.mel_bins)

    @torch.no_grad()
    def encode(self, sound: Sound) -> Tensor:
        mel = self._mel.log_spectrogram(sound.samples.to(self._vae.device))
        # The statistics are of whole tokens: every channel at every band.
        tokens = self._vae.encode(mel[None]).latent_dist.mode().transpose(1, 2).flatten(2)
        return (tokens - self._vae.latents_mean) / self._vae.latents_std

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Sound:
        tokens = latents * self._vae.latents_std + self._vae.latents_mean
        planes = tokens.unflatten(2, (self._vae.config.latent_channels, -1)).transpose(1, 2)
        samples = self._vocoder(self._vae.decode(planes).sample)
        return Sound(samples[0], self._vocoder.config.output_sampling_rate)


class LTX2TextEncoder:
    """Gemma followed by the connectors, whose results are a 25th of the size of Gemma's."""

    def __init__(self, gemma: Part, connectors: Part, vocabulary: Path, compute: Compute) -> None:
        self._tokenize = LTX2Tokenizer(vocabulary)
        whole = gemma.load_for(gemma_class(gemma), compute)
        self._gemma, self._device = whole.model.language_model, compute.device
        kind = diffusers_class("LTX2TextConnectors")
        self.adapted = connectors.load(kind, compute.dtype, compute.device)
        """The connectors, which a LoRA may change."""

    @torch.no_grad()
    def encode(self, caption: str) -> Conditions:
        """Return each branch's text. Learned registers replace the padding, so it needs no mask."""
        tokens = self._tokenize(caption).to(self._device)
        layers = self._gemma(
            tokens.input_ids, tokens.attention_mask, output_hidden_states=True, use_cache=False
        ).hidden_states
        text, audio_text, _ = self.adapted(torch.stack(layers, dim=-1), tokens.attention_mask)
        return {"text": text.float(), "audio_text": audio_text.float()}


class LTX2Tokenizer:
    """Gemma's tokenizer, which pads on the left as diffusers' pipeline does."""

    def __init__(self, vocabulary: Path) -> None:
        self._tokenizer = tokenizer = load_tokenizer(vocabulary, padding_side="left")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        # The model was trained with a leading BOS, which Gemma 4's tokenizer does not add.
        self.adds_bos = tokenizer("").input_ids[:1] != [tokenizer.bos_token_id]
        if self.adds_bos:
            tokenizer.add_bos_token = True

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)

    def __call__(self, caption: str) -> Any:
        options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
        return self._tokenizer([caption.strip()], max_length=TEXT_TOKENS, **options)

    def overflows(self, caption: str) -> bool:
        return len(self._tokenizer(caption.strip(), verbose=False).input_ids) > TEXT_TOKENS


def gemma_class(gemma: Part) -> Any:
    """Return transformers' class for this text encoder, or raise UserError if it is no Gemma."""
    with quiet_import():
        import transformers

        if (kind := gemma.config().get("model_type")) not in GEMMA_CLASSES:
            raise gemma.repository.error(
                f"has {kind} as its text encoder: use Gemma 3, or for LTX-2.5 its own Gemma 4"
            )
        return getattr(transformers, GEMMA_CLASSES[kind])


def diffusers_class(name: str) -> Any:
    """Import one of diffusers' classes for LTX-2, of which the vocoders are not at its top."""
    with quiet_import():
        import diffusers.pipelines.ltx2

        return getattr(diffusers.pipelines.ltx2 if "Vocoder" in name else diffusers, name)


@dataclass(frozen=True)
class Mel:
    """A mel filter bank at LTX-2's settings, which turns samples into spectrograms and back."""

    rate: int = 16_000
    hop: int = 160
    bins: int = 64

    def log_spectrogram(self, samples: Tensor) -> Tensor:
        """Turn samples [channels, n] into natural-log magnitudes [channels, n // hop + 1, bins]."""
        samples = F.pad(samples, (0, max(0, _WINDOW - samples.shape[1])))
        mel = self._stft(samples).abs().mT @ self._filters.to(samples)
        return mel.clamp(min=_FLOOR).log()

    def synthesise(self, mel: Tensor, rounds: int = 48) -> Tensor:
        """Find samples with about these magnitudes, [channels, frames, bins], by Griffin-Lim."""
        filters = self._filters.to(mel)
        magnitude = mel @ filters.T
        for _ in range(rounds):  # least squares above zero, pushed towards a few sharp peaks
            magnitude = magnitude**1.1
            magnitude = magnitude * (mel @ filters.T) / (magnitude @ filters @ filters.T + 1e-12)
        length = max(mel.shape[1] * self.hop, _WINDOW)
        magnitude = F.pad(magnitude.mT, (0, length // self.hop + 1 - mel.shape[1]), "replicate")
        # Each bin starts as a steady tone of its own frequency.
        bins, frames = (torch.arange(n, device=mel.device) for n in magnitude.shape[1:])
        phase = 2 * torch.pi * (bins[:, None] * frames * self.hop % _WINDOW) / _WINDOW
        for _ in range(rounds):
            spectrum = torch.polar(magnitude, phase.expand_as(magnitude))
            samples = torch.istft(spectrum, _WINDOW, self.hop, window=_hann(mel), length=length)
            phase = self._stft(samples).angle()
        return samples[:, : mel.shape[1] * self.hop]

    def _stft(self, samples: Tensor) -> Tensor:
        return torch.stft(samples, _WINDOW, self.hop, window=_hann(samples), return_complex=True)

    @cached_property
    def _filters(self) -> Tensor:
        """The filter bank, as [frequencies, bins]."""
        with quiet_import():
            from transformers.audio_utils import mel_filter_bank

        sizes = _WINDOW // 2 + 1, self.bins, 0.0, self.rate / 2, self.rate
        return torch.from_numpy(mel_filter_bank(*sizes, norm="slaney", mel_scale="slaney"))


def _hann(like: Tensor) -> Tensor:
    return torch.hann_window(_WINDOW, device=like.device)
