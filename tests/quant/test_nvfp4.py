import pytest
import torch

from tests.support.fp4 import CASES, GOLDEN, flashinfer_values, relative_error
from videodit import UserError
from videodit.quant import quantize_nvfp4


@pytest.mark.parametrize("case", CASES)
def test_against_flashinfers_reference(case):
    packed = quantize_nvfp4(GOLDEN[f"{case}.x"])
    values, encode = flashinfer_values(case)
    assert torch.equal(packed.codes, GOLDEN[f"{case}.flashinfer.codes"])
    assert torch.equal(packed.scales.view(torch.uint8), GOLDEN[f"{case}.flashinfer.scales"])
    assert torch.equal(packed.dequantize(), values * (1 / encode))


def test_against_torchaos_decoder():
    torchao = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    packed = quantize_nvfp4(torch.randn(32, 64))
    theirs = torchao.NVFP4Tensor(
        packed.codes, packed.scales, 16, torch.float32, packed.global_scale
    )
    torch.testing.assert_close(theirs.dequantize(torch.float32), packed.dequantize())


def test_ties_go_to_the_even_code():
    x = torch.zeros(2, 16)
    x[0, 0], x[1, :8] = 2688, torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5, 6])
    assert quantize_nvfp4(x).dequantize()[1, :8].tolist() == [0, 1, 1, 2, 2, 4, -4, 6]


def test_gaussian_noise_has_the_formats_known_error():
    x = torch.randn(3, 128, 256)
    assert relative_error(quantize_nvfp4(x).dequantize(), x) == pytest.approx(0.095, abs=0.002)


def test_fp32_is_rounded_to_bf16_first():
    x = torch.randn(64, 256)
    assert torch.equal(quantize_nvfp4(x).codes, quantize_nvfp4(x.bfloat16()).codes)


@pytest.mark.parametrize("size", [0.0, 1e-38, 1e-33, 3e38])
def test_extreme_tensors_decode_to_finite_values(size):
    x = torch.linspace(-1, 1, 32) * size
    decoded = quantize_nvfp4(x).dequantize()
    assert (decoded - x).abs().max() <= max(0.2 * size, 1e-38 if size else 0)


@pytest.mark.parametrize("poison", [torch.inf, -torch.inf, torch.nan])
def test_a_non_finite_value_makes_its_block_nan_and_changes_no_other(poison):
    x = torch.randn(4, 64)
    x[1, 20] = 0
    expected = quantize_nvfp4(x).dequantize()
    expected[1, 16:32] = torch.nan
    x[1, 20] = poison
    found = quantize_nvfp4(x).dequantize()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "x", [torch.ones(4, 20), torch.ones(0, 16), torch.ones(()), torch.ones(16, dtype=torch.int32)]
)
def test_a_tensor_without_whole_float_blocks_is_refused(x):
    with pytest.raises(UserError, match="multiple of 16"):
        quantize_nvfp4(x)
