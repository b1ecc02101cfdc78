"""A stand-in for flashinfer that insists on what the real kernels document."""

import enum

import torch

from tests.support.fp4 import code_times_scale

CALLS = []
GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class SfLayout(enum.Enum):
    layout_128x4 = 0


def offsets(rows, blocks):
    """Where scale (r, c) lies in the 128x4 layout, and the padded shape."""
    shape = (-(-rows // 128) * 128, -(-blocks // 4) * 4)
    r, c = torch.arange(rows)[:, None], torch.arange(blocks)
    tile = r // 128 * (shape[1] // 4) + c // 4
    return 512 * tile + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4, shape


def nvfp4_quantize(*arguments, **options):
    CALLS.append(("nvfp4_quantize", len(arguments), list(options)))
    a, encode = arguments
    assert a.ndim == 2 and a.dtype in (torch.bfloat16, torch.float16) and a.is_contiguous()
    assert a.shape[1] % 16 == 0 and encode.dtype == torch.float32 and encode.numel() == 1
    expected = {"sfLayout": SfLayout.layout_128x4, "do_shuffle": False, "sf_vec_size": 16}
    assert options == expected | {"nvfp4_4over6": None}

    blocks = a.float().unflatten(1, (-1, 16))
    scales = (encode * blocks.abs().amax(dim=2) / 6).clamp(max=448).to(torch.float8_e4m3fn)
    # Another order of operations than ours, as approximate reciprocals have.
    scaled = (blocks * (encode / scales.float()[..., None])).nan_to_num().flatten(1)
    nibbles = ((scaled.abs()[..., None] - GRID).abs().argmin(dim=2) + 8 * (scaled < 0)).byte()
    places, shape = offsets(*scales.shape)
    swizzled = torch.zeros(shape, dtype=torch.uint8)
    swizzled.view(-1)[places] = scales.view(torch.uint8)
    return nibbles[:, ::2] + 16 * nibbles[:, 1::2], swizzled


def mm_fp4(*arguments, **options):
    CALLS.append(("mm_fp4", len(arguments), list(options)))
    a, b, a_scales, b_scales, alpha, dtype = arguments
    assert options == {"backend": "cutlass"} and dtype in (torch.bfloat16, torch.float16)
    assert alpha.dtype == torch.float32 and alpha.numel() == 1
    assert a.shape[1] == b.shape[0] and 2 * b.shape[0] % 32 == b.shape[1] % 32 == 0

    def values(codes, scales):
        places, shape = offsets(len(codes), codes.shape[1] // 8)
        assert codes.dtype == scales.dtype == torch.uint8 and scales.shape == shape
        assert codes.is_contiguous() and scales.is_contiguous()
        return code_times_scale(codes, scales.view(-1)[places])

    with torch.autocast("cpu", enabled=False):
        return (values(a, a_scales) @ values(b.T, b_scales.T).T * alpha).to(dtype)
