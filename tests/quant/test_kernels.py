"""Every fused kernel against the reference, bit for bit."""

import os
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fp4 import CASES, GOLDEN, flashinfer_values
from videodit import UserError
from videodit.quant.kernels import select_kernel
from videodit.quant.nvfp4 import NVFP4Tensor, reference_operand

CPU = torch.device("cpu")
DTYPES = [torch.float32, torch.bfloat16]
# test_triton.py runs this file again with TRITON_INTERPRET=1.
KERNELS = ["cpp", pytest.param("triton", marks=pytest.mark.gpu)]
if os.environ.get("TRITON_INTERPRET") == "1":
    KERNELS = ["interpreted"]
needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")


@pytest.fixture(scope="module", params=KERNELS)
def operand(request):
    device = torch.device("cuda") if request.param == "triton" else CPU
    if request.param == "interpreted":
        from videodit.quant.kernels.triton import TritonKernel

        kernel = TritonKernel()
    elif request.param == "cpp" and not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    else:
        kernel = select_kernel(device, "fused")

    def run(x, dtype, *amax):
        found = kernel.operand(x.to(device), dtype, *(a.to(device) for a in amax))
        return [tensor.cpu() for tensor in found]

    run.kernel, run.device = kernel, device
    return run


@pytest.mark.parametrize("dtype", DTYPES)
def test_decoding_gives_every_code_times_every_scale(operand, dtype):
    codes = torch.arange(256, dtype=torch.uint8).repeat(128, 1)
    scales = torch.arange(128, dtype=torch.uint8)[:, None].repeat(1, 32).view(torch.float8_e4m3fn)
    packed = NVFP4Tensor(codes, scales, torch.tensor(0.5))
    values, scale = operand.kernel.packed_operand(packed.to(operand.device), dtype)
    expected = packed.elements().to(dtype)
    torch.testing.assert_close(values[0].cpu(), expected, rtol=0, atol=0, equal_nan=True)
    assert scale.tolist() == [0.5]


@pytest.mark.parametrize("amax", [0.3, 50.0, 2688.0])
def test_a_given_amax_is_used_and_larger_values_saturate(operand, amax):
    x, amax = torch.randn(2, 5, 64), torch.tensor([amax, 2 * amax])
    values, decode = operand(x, torch.float32, amax)
    assert torch.equal(values, reference_operand(x, torch.float32, amax).values)
    torch.testing.assert_close(decode, amax / 2688)


def assert_same_bits(operand, x, dtype=torch.float32):
    for found, expected in zip(operand(x, dtype), reference_operand(x, dtype), strict=True):
        assert found.dtype == expected.dtype
        assert torch.equal(found.isnan(), expected.isnan())
        assert torch.equal(*(t.nan_to_num().float().view(torch.int32) for t in (found, expected)))


@pytest.mark.parametrize("case", CASES)
def test_against_flashinfers_reference(operand, case):
    values, decode = operand(GOLDEN[f"{case}.x"][None], torch.float32)
    expected, encode = flashinfer_values(case)
    assert torch.equal(values[0], expected)
    assert decode == 1 / encode


@pytest.mark.parametrize("source", DTYPES)
@pytest.mark.parametrize("result", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1, 16), (3, 7, 48), (2, 363, 192)])
def test_each_sample_is_quantized_as_the_reference_does(operand, source, result, shape):
    x = torch.randn(shape) * torch.tensor([1.0, 300.0, 0.01])[: shape[0], None, None]
    assert_same_bits(operand, x.to(source), result)


def test_the_amax_is_found_at_the_end_of_a_large_tensor(operand):
    x = torch.randn(1, 2800, 1536)
    x[0, -1, -1] = 40
    assert_same_bits(operand, x, torch.bfloat16)


@given(seed=st.integers(0, 2**32), scale=st.integers(-135, 124), spread=st.integers(0, 30))
def test_any_range_of_magnitudes(operand, seed, scale, spread):
    random = torch.Generator().manual_seed(seed)
    exponents = scale - spread * torch.rand(2, 40, 4, 1, generator=random, dtype=torch.float64)
    x = torch.randn(2, 40, 4, 16, generator=random) * 2**exponents
    assert_same_bits(operand, x.flatten(2).float())


def test_every_bf16_value_and_random_bit_patterns(operand):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    assert_same_bits(operand, every.view(256, 16, 16))
    patterns = torch.randint(-(2**31), 2**31, (64, 16, 16)).to(torch.int32).view(torch.float32)
    assert_same_bits(operand, patterns)


@pytest.mark.parametrize("poison", [0.0, -0.0, torch.inf, -torch.inf, torch.nan, 3.4e38])
def test_degenerate_values(operand, poison):
    x = torch.randn(3, 4, 64)
    x[0, 1, 20], x[1] = poison, poison
    assert_same_bits(operand, x)
    assert_same_bits(operand, x, torch.bfloat16)


@pytest.fixture
def compiler(monkeypatch):
    select_kernel.cache_clear()
    yield lambda command: monkeypatch.setenv("CXX", command)
    select_kernel.cache_clear()


@pytest.mark.parametrize("command", ["no-such-compiler", "false"])
def test_without_a_working_compiler_auto_falls_back_and_says_why(compiler, command):
    compiler(command)
    assert select_kernel(CPU).name.startswith("plain PyTorch")
    assert command in select_kernel(CPU).name
    with pytest.raises(UserError, match="kernel=fused cannot run"):
        select_kernel(CPU, "fused")


@needs_compiler
def test_a_miscompiled_kernel_is_not_used(compiler, tmp_path):
    script = tmp_path / "reckless"
    script.write_text('#!/bin/sh\nexec c++ "$@" -fassociative-math -fno-signed-zeros\n')
    script.chmod(0o755)
    compiler(str(script))
    assert "differ from the reference" in select_kernel(CPU).name
