"""A weight's NVFP4 scales, fixed where calibration chose them.

Calibrated values are not a fixed point of rounding to nearest, which would choose other scales. On
their own scales they round to their own codes again, and a weight that trains moves between codes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from videodit.core.errors import UserError
from videodit.quant.linear import as_bf16_values
from videodit.quant.nvfp4 import BLOCK, NVFP4Tensor, round_to_e2m1
from videodit.quant.products import pad_to

SCALES, GLOBAL_SCALE = "weight_scales", "weight_global_scale"
"""Their keys in a layer's recipe state. The first holds the bytes of the E4M3 block scales."""


@dataclass
class WeightScales:
    """The block scales [N, K/16] and the global scale of one weight."""

    scales: Tensor
    global_scale: Tensor

    @classmethod
    def of(cls, weight: NVFP4Tensor) -> "WeightScales":
        return cls(weight.scales, weight.global_scale)

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor], prefix: str = "") -> "WeightScales | None":
        if prefix + SCALES not in state:
            return None
        return cls(state[prefix + SCALES].view(torch.float8_e4m3fn), state[prefix + GLOBAL_SCALE])

    def state_dict(self) -> dict[str, Tensor]:
        return {SCALES: self.scales.view(torch.uint8), GLOBAL_SCALE: self.global_scale}

    def pack(self, weight: Tensor) -> NVFP4Tensor:
        """Round a weight [N, K] to bf16, and then to the nearest codes under these scales."""
        if self.scales.device != weight.device:
            self.scales = self.scales.to(weight.device)
            self.global_scale = self.global_scale.to(weight.device)
        values = pad_to(as_bf16_values(weight), BLOCK)
        if (len(values), values.shape[1] // BLOCK) != self.scales.shape:
            raise UserError(f"the calibrated scales do not fit a weight of {list(weight.shape)}")
        return NVFP4Tensor.nearest(values, self.scales, self.global_scale)

    def nearest(self, values: Tensor, rows: range, columns: range) -> Tensor:
        """Return the rounded values of one rectangle of the weight."""
        scales = self.scales[rows.start : rows.stop].to(values.device).float()
        steps = scales.repeat_interleave(BLOCK, dim=1)[:, columns.start : columns.stop]
        steps = steps * self.global_scale.to(values.device)
        return torch.where(steps > 0, round_to_e2m1(values / steps) * steps, 0.0)


def scales_of(weights: Mapping[str, Callable[[], object]]) -> dict[str, Tensor]:
    """Read a packed model's weights, and return the scales of the NVFP4 ones as recipe state."""
    state: dict[str, Tensor] = {}
    for name, read in weights.items():
        if isinstance(weight := read(), NVFP4Tensor):
            own = WeightScales.of(weight).state_dict()
            state |= {name.removesuffix("weight") + key: tensor for key, tensor in own.items()}
    return state


def only_scales(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights' scales among a recipe's state."""
    return {name: tensor for name, tensor in state.items() if name.endswith((SCALES, GLOBAL_SCALE))}
