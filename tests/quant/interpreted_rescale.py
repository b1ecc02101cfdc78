"""Run by test_triton.py. Only in fp32, since the interpreter truncates casts to bf16."""

import pytest
import torch

from videodit.quant.kernels.triton import rescale


@pytest.mark.parametrize("bias", [None, torch.linspace(-1, 1, 600)])
def test_interpreted_rescale_gives_each_sample_its_scale(bias):
    sums, x_scale, weight_scale = torch.randn(3 * 7, 600), torch.rand(3), torch.rand(1)
    expected = sums.view(3, 7, 600) * (x_scale * weight_scale).view(3, 1, 1)
    found = rescale(sums, x_scale, weight_scale, bias, torch.float32)
    assert torch.equal(found, expected if bias is None else expected + bias)
