"""The FP8 product: `torch._scaled_mm` on a GPU that has FP8 units, and emulated elsewhere."""

import functools
from typing import Literal

import torch
from torch import Tensor

from videodit.core.errors import UserError, first_line
from videodit.quant.products import Scaled, pad_to

ProductChoice = Literal["auto", "scaled_mm", "reference"]

SCALED_MM, EMULATED = "torch._scaled_mm", "emulated"
TOLERANCE = 1e-2
"""The relative error allowed against the emulation. With row scales, the result is bf16."""


def multiply(a: Scaled, b: Scaled, choice: ProductChoice, rowwise: bool) -> Tensor:
    """Return `a @ b.T` in fp32."""
    if _is_real(a.values.device, choice, rowwise):
        return _scaled_mm(a, b, rowwise)
    return a.times(b)


@functools.cache
def select_product(device: torch.device, choice: ProductChoice, rowwise: bool) -> str:
    """Return the name of the FP8 product that will run on a device, having tried it."""
    has_units = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
    if choice == "reference" or (choice == "auto" and not has_units):
        return EMULATED
    try:
        _check(device, rowwise)
    except Exception as error:  # what it supports differs between GPUs and versions
        if choice == "scaled_mm":
            raise UserError(
                f"kernel=scaled_mm cannot run on {device} ({first_line(error)}): use auto"
            ) from error
        return f"{EMULATED}, because {SCALED_MM} failed: {first_line(error)}"
    return SCALED_MM


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_real(device: torch.device, choice: ProductChoice, rowwise: bool) -> bool:
    return select_product(device, choice, rowwise) == SCALED_MM


def _scaled_mm(a: Scaled, b: Scaled, rowwise: bool) -> Tensor:
    def padded(values: Tensor) -> Tensor:  # as bytes, since padding is not defined for FP8
        return pad_to(pad_to(values.view(torch.uint8), 16), 16, -2).contiguous().view(values.dtype)

    scales = [pad_to(x.scale, 16, -2) if rowwise else x.scale for x in (a, b)]
    y = torch._scaled_mm(
        padded(a.values),
        padded(b.values).T,
        scales[0].contiguous(),
        scales[1].reshape(1, -1),
        out_dtype=torch.bfloat16 if rowwise else torch.float32,
    )
    return y[: len(a.values), : len(b.values)].float()


def _check(device: torch.device, rowwise: bool) -> None:
    ramp = torch.arange(40 * 72, dtype=torch.float32, device=device).view(40, 72)
    scale = 1 + ramp[: 40 if rowwise else 1, :1] / 1000
    b = Scaled((ramp[:24].cos() * 100).to(torch.float8_e4m3fn), scale[:24] / 3)
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        a = Scaled((ramp.sin() * 100).to(dtype), scale)
        expected = a.times(b)
        if not (_scaled_mm(a, b, rowwise) - expected).norm() <= TOLERANCE * expected.norm():
            raise RuntimeError("its results differ from the emulation's")
