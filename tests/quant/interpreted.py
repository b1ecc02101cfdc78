"""Run by test_triton.py. Only in fp32, since the interpreter truncates casts to bf16."""

import pytest
import torch

from tests.support.fp4 import CASES, GOLDEN, relative_error
from videodit.quant.fp8_gemm import E4M3, E5M2, plain_cast
from videodit.quant.kernels import fp8_triton
from videodit.quant.kernels.attention import TiledAttention
from videodit.quant.kernels.int8 import Int8Kernel
from videodit.quant.kernels.int8_triton import TritonInt8Kernel
from videodit.quant.kernels.reference import Kernel
from videodit.quant.kernels.triton import TritonKernel, rescale
from videodit.quant.kernels.triton_attention import TritonAttention
from videodit.quant.nvfp4 import reference_pack


@pytest.mark.parametrize("bias", [None, torch.linspace(-1, 1, 600)])
def test_interpreted_rescale_gives_each_sample_its_scale(bias):
    sums, x_scale, weight_scale = torch.randn(3 * 7, 600), torch.rand(3), torch.rand(1)
    expected = sums.view(3, 7, 600) * (x_scale * weight_scale).view(3, 1, 1)
    (found,) = rescale(sums, x_scale, weight_scale, [] if bias is None else [bias], torch.float32)
    assert torch.equal(found, expected if bias is None else expected + bias)


@pytest.mark.parametrize(
    ("layers", "has_bias", "paired", "fused"),
    [
        (1, True, False, False),
        (2, False, True, False),
        (3, True, False, False),
        (3, True, True, True),
    ],
)
def test_interpreted_group_equals_its_layers_one_by_one(
    monkeypatch, layers, has_bias, paired, fused
):
    monkeypatch.setattr(torch, "mm", lambda a, b, out_dtype: a.float() @ b.float())
    x = torch.randn(2, 37, 272) * torch.tensor([1.0, 30.0]).view(2, 1, 1)
    weights = [10.0**-n * torch.randn(70, 272) for n in range(layers)]
    weights[-1][-1, -1] *= 50  # each amax has several parts, and this is in the last
    biases = [10.0**-n * torch.randn(70) for n in range(layers * has_bias)]
    results = (
        k.group(x, weights, biases, torch.float32, paired, fused)
        for k in (TritonKernel(), Kernel())
    )
    for found, expected in zip(*results, strict=True):
        assert relative_error(found, expected) < 1e-6


@pytest.mark.parametrize("case", CASES)
def test_interpreted_packer_writes_the_references_bytes(case):
    x = GOLDEN[f"{case}.x"].repeat(3, 1)[None, :70].float()
    x[0, 5, 20] = torch.inf
    for found, expected in zip(TritonKernel().pack(x, None), reference_pack(x, None), strict=True):
        assert torch.equal(found, expected)


def test_interpreted_pairs_equal_the_references():
    x, bias = torch.randn(4, 33, 272) * torch.rand(4, 1, 1), torch.randn(272)
    x[2], x[1, 5, 20] = x[0], torch.inf
    results = [
        [
            kernel.amax(x, paired=True),
            *kernel.operand(x, torch.float32, paired=True),
            *kernel.pack(x, None, paired=True),
            kernel.both_passes(*x.chunk(2), bias, torch.float32),
        ]
        for kernel in (TritonKernel(), Kernel())
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("group", "bias"), [(1, None), (64, torch.linspace(-1, 1, 21))])
def test_interpreted_int8_equals_the_reference(group, bias):
    x, weight = torch.randn(9, 1088), torch.randn(21, 1088)
    x[1], x[2, 5], x[3, 7] = 0, torch.inf, torch.nan
    results = []
    for kernel in (TritonInt8Kernel(), Int8Kernel()):
        operands = kernel.quantize(x, group), kernel.quantize(weight, group)
        results.append([*operands[0], kernel.matmul(*operands, bias, torch.float32)])
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("rows", [1, 256])
def test_interpreted_fp8_cast_equals_torchs_on_every_bf16_value(dtype, rows):
    x = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float().view(256, 256).T[:, 3:]
    scale = torch.linspace(1, 3, rows)[:, None]
    found, expected = (cast(x, scale, dtype).float() for cast in (fp8_triton.cast, plain_cast))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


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
