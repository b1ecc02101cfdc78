"""E2M1, the four-bit element of NVFP4 and MXFP4. Bit 3 is the sign."""

import torch
from torch import Tensor

E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_MAX = 6.0


def round_to_e2m1(x: Tensor, stochastic: bool = False) -> Tensor:
    """Round to the nearest E2M1 value, with ties to even, saturating at 6. -0 becomes 0.

    `stochastic` takes either neighbour, with the chances that make the mean right.
    """
    x = x.clamp(-E2M1_MAX, E2M1_MAX)
    spacing = (x.abs() / 2).floor().clamp(0.5, 2.0)  # 0.5 below 2, 1 below 4, then 2
    steps = x / spacing
    if stochastic:
        return (steps.floor() + (torch.rand_like(x) < steps - steps.floor())) * spacing + 0.0
    return steps.round() * spacing + 0.0


def pack_codes(elements: Tensor) -> Tensor:
    """Pack E2M1 values [..., K] into uint8 [..., K/2], with the even element in the low nibble."""
    index = torch.bucketize(elements.abs(), _magnitudes(elements.device))
    nibbles = (index.clamp(max=7) + 8 * (elements < 0)).to(torch.uint8)
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)


def unpack_codes(codes: Tensor) -> Tensor:
    """Undo `pack_codes`, and return fp32 values."""
    magnitudes = _magnitudes(codes.device)
    values = torch.cat([magnitudes, -magnitudes])
    # Both elements of each of the 256 bytes, as one 64-bit number, so that one lookup does.
    pairs = torch.cartesian_prod(values, values).flip(1).contiguous().view(torch.int64).flatten()
    return (
        pairs.index_select(0, codes.flatten().int()).view(torch.float32).view(*codes.shape[:-1], -1)
    )


def _magnitudes(device: torch.device) -> Tensor:
    """Return `E2M1_VALUES`, computed on the device: a copy from the host would wait for a GPU."""
    code = torch.arange(8, dtype=torch.float32, device=device)
    return (code / 2).maximum(code - 2).maximum(2 * code - 8)
