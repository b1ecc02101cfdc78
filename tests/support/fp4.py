"""NVFP4's golden vectors, and a decoder that shares nothing with the code under test."""

from pathlib import Path

import torch
from safetensors.torch import load_file

GOLDEN = load_file(Path(__file__).parents[1] / "fixtures" / "fp4_golden.safetensors")
CASES = ["normal", "heavy", "ties", "zero_block", "tiny", "huge", "wide"]


def code_times_scale(codes, scales):
    nibbles = torch.stack([codes % 16, codes // 16], dim=-1).flatten(-2).long()
    exponent, mantissa = nibbles // 2 % 4, nibbles % 2
    magnitude = torch.where(exponent == 0, mantissa / 2, (2 + mantissa) * 2.0 ** (exponent - 2))
    scales = scales.view(torch.float8_e4m3fn).float().repeat_interleave(16, dim=-1)
    return torch.where(nibbles >= 8, -magnitude, magnitude) * scales


def flashinfer_values(case):
    """Code times block scale, and the encode scale."""
    codes, scales, encode = (
        GOLDEN[f"{case}.flashinfer.{part}"] for part in ("codes", "scales", "global_encode")
    )
    return code_times_scale(codes, scales), encode


def relative_error(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()
