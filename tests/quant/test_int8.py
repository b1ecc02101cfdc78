"""Rotated INT8: the format, its kernels, and comfy-kitchen as their judge."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support.fp4 import relative_error
from videodit import UserError, quant
from videodit.quant.int8 import quantize_int8, rotation
from videodit.quant.kernels import select_int8_kernel
from videodit.quant.kernels.int8 import Int8Kernel, IntMMKernel
from videodit.quant.kernels.int8_cpu import CpuInt8Kernel

CPU = torch.device("cpu")
KERNELS = ["avx2", "vnni", "fp32", "int_mm", pytest.param("triton", marks=pytest.mark.gpu)]


def kernel_on(name):
    """Each of the CPU's three products runs on any CPU, however slowly."""
    if name == "triton":
        return select_int8_kernel(device := torch.device("cuda", 0), "fused"), device
    if name == "int_mm":
        return IntMMKernel(), CPU
    kernel = CpuInt8Kernel()
    if name == "avx2" and not kernel.has_avx2:
        pytest.skip("needs AVX2")
    kernel.has_vnni, kernel.has_avx2 = name == "vnni", name == "avx2"
    return kernel, CPU


def test_the_rotation_is_its_own_inverse_and_leaves_a_constant_as_it_is():
    """Sylvester's matrix would gather a constant row into one outlier."""
    matrix = rotation(256, CPU)
    assert (matrix @ matrix).equal(torch.eye(256))
    assert (torch.ones(256) @ matrix).equal(torch.ones(256))


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("rows", "width", "outputs", "group"),
    [(1, 7, 3, 1), (13, 48, 17, 16), (50, 768, 70, 256), (1600, 64, 130, 64)],
)
def test_a_kernel_equals_the_reference(name, dtype, rows, width, outputs, group):
    """The values are whole numbers, whose rotation is exact in any order."""
    x, weight = (torch.randint(-127, 128, (n, width)).to(dtype) for n in (rows, outputs))
    bias, results = torch.randn(outputs), []
    for kernel, device in (kernel_on(name), (Int8Kernel(), CPU)):
        a, b = (kernel.quantize(t.to(device), group) for t in (x, weight))
        products = [kernel.matmul(a, b, each, dtype) for each in (None, bias.to(device))]
        results.append([t.cpu() for t in (*a, kernel.decode(b, group, dtype), *products)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("name", KERNELS)
def test_extreme_codes_do_not_saturate_and_a_row_that_is_not_finite_stays_so(name):
    (kernel, device), x = kernel_on(name), torch.ones(4, 8960)
    x[1], x[2, 5], x[3, 7] = 0, torch.inf, torch.nan
    operands = (kernel.quantize(t.to(device), 256) for t in (x, -torch.ones(8, 8960)))
    y = kernel.matmul(*operands, None, torch.float32)[:, 0].tolist()
    assert y == pytest.approx([-8960, 0, torch.nan, torch.nan], rel=1e-4, nan_ok=True)


def with_outliers(*shape):
    x = torch.randn(*shape)
    x[..., ::100] *= 30
    return x


def test_rotation_takes_the_error_under_outliers_down_to_that_without():
    errors, x = [], with_outliers(64, 512)
    for rotate in (False, True):
        model = nn.Sequential(nn.Linear(512, 64, bias=False))
        expected = model(x)
        quant.prepare(model, "int8_qat", rotate=rotate)
        errors.append(relative_error(model(x), expected))
    assert errors[1] < 0.012 < 0.03 < errors[0]


def test_calibration_to_int8_removes_the_weights_half_of_the_squared_error():
    mixing = torch.randn(8, 64)
    *batches, x = torch.randn(9, 256, 8) @ mixing
    dense, rounded, calibrated = (nn.Sequential(nn.Linear(64, 48)) for _ in range(3))
    for model in (rounded, calibrated):
        model.load_state_dict(dense.state_dict())
    quant.prepare(rounded, "int8_qat")
    quant.calibrate(calibrated, batches, to="int8", effort="quick")
    assert relative_error(calibrated(x), dense(x)) < 0.76 * relative_error(rounded(x), dense(x))


def test_without_a_compiler_it_says_why_it_is_slow_or_refuses(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no C++ compiler" in select_int8_kernel.__wrapped__(CPU, "auto").name
    with pytest.raises(UserError, match="kernel=fused cannot run"):
        select_int8_kernel.__wrapped__(CPU, "fused")


@pytest.mark.ci
def test_comfy_kitchen_computes_the_same_layer(monkeypatch):
    monkeypatch.syspath_prepend(Path(sys.prefix, "readers"))
    from comfy_kitchen.backends.eager.quantization import int8_linear

    model, x = nn.Sequential(nn.Linear(512, 64)), with_outliers(40, 512).bfloat16().float()
    dense, packed = model(x), quantize_int8(model[0].weight)
    theirs = int8_linear(x, packed.codes, packed.scale, model[0].bias, torch.float32, convrot=True)
    quant.prepare(model, "int8_qat")
    assert relative_error(model(x), theirs) < 0.05 * relative_error(dense, theirs)
