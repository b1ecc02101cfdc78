"""Other tools' quantized files: each layout is decoded to its values, or refused by name."""

import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from videodit import UserError
from videodit.models.weight_files import read_shapes, read_weights

E4M3 = torch.float8_e4m3fn
CODES = torch.randint(-15, 16, (256, 384), generator=torch.Generator().manual_seed(0)).float()


def label(**details):
    return torch.tensor(list(json.dumps(details).encode()), dtype=torch.uint8)


def read(layer, metadata=None):
    save_file({f"a.{leaf}": t for leaf, t in layer.items()}, "theirs.safetensors", metadata)
    found = dict(read_weights(files := [Path("theirs.safetensors")]))
    assert found.keys() == read_shapes(files).keys() == {"a.weight"}
    return found["a.weight"]


@pytest.mark.parametrize("dtype", [E4M3, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "grid", "shape"),
    [
        ("scale_weight", (1, 1), ()),  # ComfyUI's older files
        ("weight_scale", (1, 1), (1,)),
        ("weight_scale", (256, 1), (256,)),  # ModelOpt
        ("scale_weight", (256, 1), (256, 1)),
        ("scale_weight", (256, 6), (256, 6, 1)),  # musubi-tuner's blocks of 64
        ("weight_scale_inv", (2, 3), (2, 3)),  # blocks of 128x128
        ("weight_scale", (2, 3), (2, 1, 3, 1)),
        ("weight_scale", (1, 384), (1, 384)),
    ],
)
def test_each_scale_multiplies_its_own_block(name, grid, shape, dtype):
    scale = torch.rand(grid)
    expected = CODES * torch.kron(scale, torch.ones(256 // grid[0], 384 // grid[1]))
    layer = {"weight": CODES.to(dtype), name: scale.view(shape), "input_scale": torch.ones(())}
    assert read(layer).equal(expected)


def test_a_last_block_may_be_short_and_a_scale_may_be_in_the_next_shard():
    save_file({"a.weight": CODES[:130].to(E4M3)}, "1.safetensors")
    save_file({"a.weight_scale_inv": torch.tensor([[2.0] * 3, [3.0] * 3])}, "2.safetensors")
    ((_, found),) = read_weights([Path("1.safetensors"), Path("2.safetensors")])
    assert found.equal(torch.cat([2 * CODES[:128], 3 * CODES[128:130]]))


def test_mxfp8_without_comfyuis_label_is_row_by_row():
    powers = torch.randint(-3, 3, (256, 12))
    found = read({"weight": CODES.to(E4M3), "weight_scale": (powers + 127).byte()})
    assert found.equal(CODES * (2.0**powers).repeat_interleave(32, dim=1))


@pytest.mark.ci
def test_comfyuis_mxfp8_is_decoded_as_comfy_kitchen_does(monkeypatch):
    monkeypatch.syspath_prepend(Path(sys.prefix, "readers"))
    import comfy_kitchen

    weight = torch.randn(160, 96) * torch.logspace(-2, 2, 160)[:, None]
    codes, scales = comfy_kitchen.quantize_mxfp8(weight.bfloat16())
    layer = {"weight": codes, "weight_scale": scales.view(torch.uint8)}
    found = read(layer | {"comfy_quant": label(format="mxfp8")})
    assert found.equal(comfy_kitchen.dequantize_mxfp8(codes, scales, torch.float32))


def test_int8_is_read_by_the_headers_label_too():
    listed = {
        "_quantization_metadata": json.dumps({"layers": {"a": {"format": "int8_tensorwise"}}})
    }
    layer = {"weight": CODES.to(torch.int8), "weight_scale": torch.tensor(0.25)}
    assert read(layer, listed).equal(CODES / 4)


ONE = torch.ones(())


@pytest.mark.parametrize(
    ("dtype", "more", "said"),
    [
        (torch.int8, {}, "integer format other than"),
        (torch.int8, {"weight_scale": ONE}, "integer format other than"),
        (torch.int8, {"comfy_quant": label(format="int8_tensorwise")}, "integer format other than"),
        (torch.int8, {"SCB": ONE}, "bitsandbytes"),
        (torch.int8, {"weight_zero_point": ONE}, "zero point"),
        (torch.uint8, {"weight_scale_2": ONE}, "packed FP4"),
        (torch.uint8, {"weight_scale": ONE}, "torch.uint8"),
        (E4M3, {"weight_scale": ONE, "pre_quant_scale": torch.ones(384)}, "smoothed inputs"),
        (E4M3, {"weight_scale": torch.ones(5, 7)}, "no known layout"),
        (E4M3, {"weight_scale": torch.ones(384)}, "no known layout"),
        (E4M3, {"weight_scale": ONE, "scale_weight": ONE.clone()}, "no known layout"),
        (E4M3, {"scale": ONE}, "a scale of no known kind"),
        (E4M3, {"weight_scale": ONE, "comfy_quant": label(format="new")}, "new"),
        (E4M3, {"other.weight_scale": ONE}, "without its weight"),
    ],
)
def test_any_other_layout_is_refused_by_name(dtype, more, said):
    with pytest.raises(UserError, match=f"theirs.safetensors holds .*{said}"):
        read({"weight": CODES.to(dtype)} | more)
