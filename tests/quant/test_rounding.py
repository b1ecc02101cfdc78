"""Calibration's fused rounding against its reference, bit for bit."""

import os
from functools import partial

import pytest
import torch

from tests.quant.test_kernels import KERNELS, needs_compiler
from videodit.quant.fp8_gemm import FP8Gemm
from videodit.quant.int8_qat import Int8Gemm
from videodit.quant.kernels import rounding
from videodit.quant.nvfp4 import NVFP4Grid
from videodit.quant.products import ByteGrid, Scaled

pytestmark = needs_compiler
GRIDS = {
    "nvfp4": lambda weight: NVFP4Grid(weight.abs().max()),
    "fp8": lambda weight: FP8Gemm("tensor", "auto").grid(weight),
    "int8": lambda weight: Int8Gemm(rotates=False).grid(weight),
}


@pytest.mark.parametrize("name", GRIDS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_fused_block_has_the_references_codes_scales_and_errors(kernel, name):
    rows = 29 if os.environ.get("TRITON_INTERPRET") else 1100
    weight = torch.randn(rows, 16) * torch.logspace(0, -7, rows)[:, None]
    weight[3], weight[4, 1:], weight[5] = 0, -1e-9, weight[5].round()
    wanted, feedback = weight.T * (1 + 0.1 * torch.randn(16, rows)), 0.3 * torch.randn(16, 16)
    wanted[:, 0] *= 9  # saturates both the scale and the codes
    weight, wanted, feedback, cost = (
        x.contiguous().to("cuda" if kernel == "triton" else "cpu")
        for x in (weight, wanted, feedback, torch.rand(16))
    )
    grid = GRIDS[name](weight)
    if kernel == "interpreted":
        from videodit.quant.kernels import rounding_triton

        fused = partial(rounding.fused, rounding_triton.round_block)
    else:
        fused = rounding.select_rounding(weight, grid)
    assert fused is not rounding.round_block
    results = []
    for own in (fused, rounding.round_block):
        errors, codes, scales = weight.T.contiguous(), wanted.clone(), weight.new_empty(rows)
        own(grid, errors, codes, feedback.T, cost, scales)
        assert torch.equal(errors, weight.T - codes * scales)
        results.append(torch.cat([codes, scales[None]]).view(torch.int32))
    assert torch.equal(*results)


def test_a_users_grid_is_rounded_by_its_own_methods():
    class Ternary(NVFP4Grid):
        def round(self, x):
            return x.sign()

    weight = torch.randn(4, 16)
    int4 = ByteGrid(Scaled(weight.to(torch.int8), torch.ones(4, 1)), 7, None)
    for grid in (Ternary(weight.max()), int4):
        assert rounding.select_rounding(weight, grid) is rounding.round_block


def test_a_kernel_that_differs_from_the_reference_is_dropped_with_a_warning(monkeypatch):
    said = []
    monkeypatch.setattr(rounding, "warn", said.append)
    monkeypatch.setattr(rounding, "_checked_kernel", rounding._checked_kernel.__wrapped__)
    monkeypatch.setattr(rounding, "_E2M1", (4, 0, 1))
    weight = torch.randn(4, 16)
    assert rounding.select_rounding(weight, GRIDS["nvfp4"](weight)) is rounding.round_block
    assert "differ from the reference's" in said[0]
