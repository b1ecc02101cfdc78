"""Run by test_triton.py. Only in fp32, since the interpreter truncates casts to bf16."""

import pytest
import torch

from tests.support.fp4 import CASES, GOLDEN, relative_error
from videodit.quant.kernels.attention import TiledAttention
from videodit.quant.kernels.triton import TritonKernel, rescale
from videodit.quant.kernels.triton_attention import TritonAttention
from videodit.quant.nvfp4 import reference_pack


@pytest.mark.parametrize("bias", [None, torch.linspace(-1, 1, 600)])
def test_interpreted_rescale_gives_each_sample_its_scale(bias):
    sums, x_scale, weight_scale = torch.randn(3 * 7, 600), torch.rand(3), torch.rand(1)
    expected = sums.view(3, 7, 600) * (x_scale * weight_scale).view(3, 1, 1)
    found = rescale(sums, x_scale, weight_scale, bias, torch.float32)
    assert torch.equal(found, expected if bias is None else expected + bias)


@pytest.mark.parametrize("case", CASES)
def test_interpreted_packer_writes_the_references_bytes(case):
    x = GOLDEN[f"{case}.x"].repeat(3, 1)[None, :70].float()
    x[0, 5, 20] = torch.inf
    for found, expected in zip(TritonKernel().pack(x, None), reference_pack(x, None), strict=True):
        assert torch.equal(found, expected)


@pytest.mark.parametrize(("queries", "keys", "width"), [(70, 150, 48), (64, 64, 32), (3, 5, 16)])
def test_interpreted_attention_equals_the_tiled_one(queries, keys, width):
    q, grad = torch.randn(2, 2, 2, queries, width)
    k, v = 2 * torch.randn(2, 2, 2, keys, width)
    results = []
    for kernel in (TritonAttention(torch.float32), TiledAttention()):
        _, plain, peak, total = forward = kernel.forward(q, k, v)
        results.append(
            [*forward, *kernel.backward(grad, q, k, v, peak, total, (grad * plain).sum(-1))]
        )
    for found, expected in zip(*results, strict=True):
        assert relative_error(found, expected) < 2e-3  # the last bit of exp may flip a rare code
