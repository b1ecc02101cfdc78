"""How much work a calibration does, and what that comes to in forward passes."""

import math
from dataclasses import dataclass, replace
from typing import Self

TUNING_ROUNDS = 4
"""How often tuning measures the held-out error and saves its state."""
SCORED_SAMPLES = 2
"""How many more videos are sampled, to score the result on."""
RANKED_FOR_REPORT = 4
"""How many examples rank the layers that a report names."""
_STREAM_BYTES = 16 * 2**30
_WITH_BACKWARD = 3
"""The work of a forward pass, its recomputation and a backward pass that no weight takes."""


@dataclass(frozen=True)
class Effort:
    """A calibration's size. An example is one forward pass or, under guidance, a step's two."""

    passes: int
    """How many examples supply the inputs by which weights are rounded, at most."""
    rows: int
    """How many of each layer's input rows are kept from those, at most."""
    steps: int
    """How many steps of tuning follow, each on one example."""
    probes: int = 0
    """How many backward passes find which errors matter. Without any, all count alike."""
    samples: int = 8
    """How many videos `videodit quantize` samples for its examples."""
    sampling_steps: int = 8
    """How many of the sampler's steps each of those takes, at most."""

    @property
    def held_out(self) -> int:
        """How many held-out examples judge the tuning, at most."""
        return max(4, self.passes // 6)

    @property
    def for_scales(self) -> int:
        """How many examples set the static activation scales, at most."""
        return 2 * self.held_out

    def passes_of(self, block_output_bytes: int) -> int:
        """Return how many examples to use, given that the host holds a block's output of each."""
        return min(self.passes, max(16, _STREAM_BYTES // max(1, block_output_bytes)))

    def shared_by(self, experts: int) -> Self:
        """Return each expert's share, so that a model with two takes no longer than another."""
        shares = {name: getattr(self, name) / experts for name in ("passes", "steps", "probes")}
        return replace(self, **{name: math.ceil(share) for name, share in shares.items()})

    def forward_passes(self, guided: bool, steps: int, experts: int = 1) -> dict[str, int]:
        """Return the most work of each phase of `videodit quantize`, in forward passes.

        `steps` are the sampler's. The arithmetic of rounding itself is not counted.
        """
        each, steps = self.shared_by(experts), min(steps, self.sampling_steps)
        # Each block also runs in fp32 on a few examples, before and after its folds.
        rounding = each.passes + 24 // experts + _WITH_BACKWARD * each.probes + each.for_scales
        tuning = _WITH_BACKWARD * each.steps + (TUNING_ROUNDS + 1) * each.held_out
        examples = {
            "sampling": (self.samples + SCORED_SAMPLES) * steps,
            "rounding": experts * rounding + _WITH_BACKWARD * RANKED_FOR_REPORT,
            "tuning": experts * (tuning + each.for_scales),
            # The dense, the calibrated and the rounded model, and the last two unpaired as well.
            "scoring": SCORED_SAMPLES * steps * (5 if guided else 3),
        }
        return {phase: count * (2 if guided else 1) for phase, count in examples.items()}


EFFORTS = {
    "quick": Effort(passes=16, rows=16_384, steps=32, samples=8),
    "standard": Effort(passes=48, rows=65_536, steps=116, probes=48, samples=32),
    "thorough": Effort(passes=128, rows=65_536, steps=400, probes=64, samples=64),
}
