"""LTX-2's mel spectrogram, which its audio VAE takes and diffusers does not compute."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.core.imports import quiet_import

_WINDOW = 1024
_FLOOR = 1e-5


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
