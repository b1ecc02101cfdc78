"""Classifier-free guidance."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from videodit.core.batch import Conditions, Latents


@dataclass(frozen=True)
class Guidance:
    """The settings of classifier-free guidance.

    The velocity is `negative + scale * (positive - negative)`, as in diffusers.
    """

    scale: float = 1.0
    negative: Conditions = field(default_factory=dict)
    by_expert: Mapping[str, float] = field(default_factory=dict)
    by_modality: Mapping[str, float] = field(default_factory=dict)
    """Scales that replace `scale` for one expert or one modality. A modality's comes first."""
    rescale: float = 0.0
    """How far the result's std is brought back to the positive pass's (arXiv 2305.08891)."""

    def acts(self, expert: str, modalities: Iterable[str]) -> bool:
        """Return whether any scale differs from 1, so that the negative pass is needed."""
        return any(self._scale(expert, modality) != 1 for modality in modalities)

    def mix(self, expert: str, positive: Latents, negative: Latents) -> Latents:
        return {m: self._mix(v, negative[m], self._scale(expert, m)) for m, v in positive.items()}

    def _scale(self, expert: str, modality: str) -> float:
        return self.by_modality.get(modality, self.by_expert.get(expert, self.scale))

    def _mix(self, positive: Tensor, negative: Tensor, scale: float) -> Tensor:
        guided = negative.lerp(positive, scale)
        if not self.rescale:
            return guided
        axes = list(range(1, guided.ndim))
        ratio = positive.std(axes, keepdim=True) / guided.std(axes, keepdim=True).clamp(min=1e-12)
        return guided.lerp(guided * ratio, self.rescale)
