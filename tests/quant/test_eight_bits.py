import pytest
import torch

from tests.support.fp4 import relative_error
from tests.support.linears import bf16_randn, linear, products
from videodit import UserError
from videodit.quant import FP8, Int8QAT
from videodit.quant.kernels import scaled_mm

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def fp8(x, dtype, scaling):
    scale = (
        x.abs().amax(dim=1, keepdim=True) if scaling == "row" else x.abs().max()
    ) / torch.finfo(dtype).max
    return (x / scale).to(dtype).double() * scale


@pytest.mark.parametrize(
    ("device", "scaling", "kernel", "tolerance"),
    [
        ("cpu", "tensor", "auto", 1e-6),
        ("cpu", "row", "auto", 1e-6),
        ("cpu", "tensor", "scaled_mm", 1e-5),
        pytest.param("cuda", "tensor", "auto", 5e-3, marks=pytest.mark.gpu),
        pytest.param("cuda", "row", "auto", 5e-3, marks=pytest.mark.gpu),
    ],
)
def test_fp8_is_e4m3_forward_and_e5m2_for_gradients(device, scaling, kernel, tolerance):
    layer, _ = linear("fp8", 50, 21, device, scaling=scaling, kernel=kernel)
    x, grad = bf16_randn(2, 37, 50, device=device), bf16_randn(2, 37, 21, device=device)
    x[1] *= 64  # which must not touch its batch mate
    weight = layer.weight.detach()

    def product(a, dtype, b):
        return fp8(a, dtype, scaling) @ fp8(b, E4M3, scaling).T

    y, x_grad, weight_grad = products(layer, x, grad)
    assert relative_error(y[0], product(x[0], E4M3, weight)) < tolerance
    assert relative_error(x_grad[0], product(grad[0], E5M2, weight.T)) < tolerance
    expected = sum(product(grad[n].T, E5M2, x[n].T) for n in (0, 1))
    assert relative_error(weight_grad, expected) < tolerance
    packed = FP8(scaling=scaling).gemm().pack(weight)
    assert relative_error(packed.dequantize(), fp8(weight, E4M3, scaling)) < 1e-6


def test_a_wrong_fp8_kernel_is_refused_if_asked_for(monkeypatch):
    real = torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *a, **k: 2 * real(*a, **k))
    scaled_mm.select_product.cache_clear()
    with pytest.raises(UserError, match="differ from the emulation's"):
        FP8(kernel="scaled_mm").describe(torch.device("cpu"))
    assert FP8().describe(torch.device("cpu")).endswith("kernel: emulated")


def test_int8_against_torchs_own_fake_quantizer():
    def int8(x):
        scales, zeros = x.abs().amax(dim=1) / 127, torch.zeros(len(x), dtype=torch.int32)
        return torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, -127, 127)

    layer, _ = linear("int8_qat", rotate=False)
    x, grad, weight = bf16_randn(40, 64), bf16_randn(40, 96), layer.weight.detach()
    y, x_grad, weight_grad = products(layer, x, grad)
    # torch multiplies by the scale's reciprocal, which moves some exact ties.
    assert relative_error(y, int8(x) @ int8(weight).T) < 0.2 * relative_error(y, x @ weight.T)
    torch.testing.assert_close([x_grad, weight_grad], [grad @ weight, grad.T @ x])
    assert Int8QAT(rotate=False).gemm().pack(weight).codes.abs().amax(dim=1).eq(127).all()
