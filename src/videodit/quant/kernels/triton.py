"""The fused GPU kernel, in Triton, for compute capability 8.0 and up.

All rounding is done by hand on fp32 bits: sm_80 has no E4M3 cast, only sm_100 has an E2M1 one, and
Triton's interpreter, which checks these kernels without a GPU, gets narrowing casts wrong.
Divisions are `div_rn`, since `/` compiles to an approximation.

On short sequences a GPU waits for Python to launch kernels. So the `group_` kernels take an input
and the weights of up to three layers at once, which have one shape and dtype.

`pairs` is None, or for paired rounding half the number of samples. A kernel then forms the mean and
the difference of the input's two halves as it reads them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from videodit.quant.kernels.reference import MOST_LAYERS, Kernel
from videodit.quant.nvfp4 import BLOCK, NVFP4Tensor, Operand

AMAX_TILE = 8192  # elements that a program reads at a time
AMAX_PARTS = 512  # the most programs that share a sample's amax
TILE_BLOCKS = 256  # blocks that a program quantizes
RESCALE_ROWS, RESCALE_COLUMNS = 8, 512
OPTIONS = {"enable_fp_fusion": False}  # a fused multiply-add rounds once where PyTorch rounds twice

_LAUNCHERS: dict[tuple[Any, ...], Callable[..., None]] = {}
_MAGNITUDE = tl.constexpr(0x7FFFFFFF)
_EXPONENT = tl.constexpr(0x7F800000)  # also the bits of inf
_NAN = tl.constexpr(0x7FC00000)


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _bf16_magnitude(x: tl.tensor) -> tl.tensor:
    """Return the bits of |x| rounded to bf16. A NaN counts as inf, so rounding cannot wrap it."""
    bits = tl.minimum(_bits(x) & _MAGNITUDE, _EXPONENT)
    return (bits + 0x7FFF + ((bits >> 16) & 1)) & 0x7FFF0000


@triton.jit
def _round_to_grid(
    x: tl.tensor, largest: tl.constexpr, least_exponent: tl.constexpr, mantissa_bits: tl.constexpr
) -> tl.tensor:
    """Round ties to even, saturating: add and subtract a number whose last place is the spacing."""
    x = tl.where(x < largest, x, largest)
    binade = tl.maximum(_bits(x) & _EXPONENT, (127 + least_exponent) << 23)
    magic = _float(binade + ((23 - mantissa_bits) << 23))
    return (x + magic) - magic


@triton.jit
def _nth(n: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.where(n == 0, first, tl.where(n == 1, second, third))


@triton.jit
def _share(program: tl.tensor, parts: tl.tensor, pairs: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return a program's sample and part. A pair's two are neighbours, for the cache's sake."""
    if pairs is None:
        sample, part = program // parts, program % parts
    else:
        sample, part = program % (2 * pairs), program // (2 * pairs)
    return sample, part


@triton.jit
def _load(
    x_ptr: tl.tensor, sample: tl.tensor, size: tl.tensor, offsets: tl.tensor, pairs: tl.tensor
) -> tl.tensor:  # fmt: skip
    """Return a sample's values at the offsets, in fp32, with zeros beyond its end."""
    inside = offsets < size
    if pairs is None:
        x = tl.load(x_ptr + sample.to(tl.int64) * size + offsets, inside, 0.0).to(tl.float32)
    else:
        first = (sample % pairs).to(tl.int64)
        positive = tl.load(x_ptr + first * size + offsets, inside, 0.0).to(tl.float32)
        negative = tl.load(x_ptr + (first + pairs) * size + offsets, inside, 0.0).to(tl.float32)
        x = 0.5 * positive + tl.where(sample < pairs, 0.5, -0.5) * negative
    return x


@triton.jit
def _store_amax(
    program: tl.tensor, x_ptr: tl.tensor, partial_ptr: tl.tensor, size: tl.tensor,
    parts: tl.tensor, pairs: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Store this program's largest finite magnitude. An atomic max would need a zeroing launch."""
    sample, part = _share(program, parts, pairs)
    most = tl.zeros([TILE], tl.int32)
    start = part.to(tl.int64) * TILE
    while start < size:
        bits = _bf16_magnitude(_load(x_ptr, sample, size, start + tl.arange(0, TILE), pairs))
        most = tl.maximum(most, tl.where(bits < _EXPONENT, bits, 0))
        start += parts * TILE
    tl.store(partial_ptr + sample * parts + part, _float(tl.max(most, axis=0)))


@triton.jit
def amax_kernel(
    x_ptr: tl.tensor, partial_ptr: tl.tensor, size: tl.tensor, parts: tl.tensor, pairs: tl.tensor,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    _store_amax(tl.program_id(0), x_ptr, partial_ptr, size, parts, pairs, TILE)


@triton.jit
def group_amax_kernel(
    x_ptr: tl.tensor, w0_ptr: tl.tensor, w1_ptr: tl.tensor, w2_ptr: tl.tensor,
    partial_ptr: tl.tensor, samples: tl.tensor, size: tl.tensor, parts: tl.tensor,
    pairs: tl.tensor, w_size: tl.tensor, w_parts: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Store the partial maxima of the input's samples, and after them those of each weight."""
    later = tl.program_id(0) - samples * parts
    if later < 0:
        _store_amax(tl.program_id(0), x_ptr, partial_ptr, size, parts, pairs, TILE)
    else:
        layer = later // w_parts
        w_ptr = _nth(layer, w0_ptr, w1_ptr, w2_ptr)
        own_ptr = partial_ptr + samples * parts + layer * w_parts
        _store_amax(later % w_parts, w_ptr, own_ptr, w_size, w_parts, None, TILE)


@triton.jit
def _quantize_tile(
    program: tl.tensor, x_ptr: tl.tensor, partial_ptr: tl.tensor, decode_ptr: tl.tensor,
    size: tl.tensor, parts: tl.tensor, pairs: tl.tensor, PARTS: tl.constexpr, BLOCKS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return this program's E2M1 magnitudes, sign bits, scales, finiteness and offsets."""
    sample, tile = _share(program, tl.cdiv(size, BLOCKS * 16), pairs)
    part = tl.arange(0, PARTS)
    amax = tl.max(tl.load(partial_ptr + sample * parts + part, part < parts, 0.0), axis=0)
    encode = tl.minimum(tl.div_rn(2688.0, tl.maximum(amax, 2.0**-110)), 2.0**116)
    decode = tl.div_rn(1.0, encode)
    if tile == 0:
        tl.store(decode_ptr + sample, decode)

    start = tile.to(tl.int64) * (BLOCKS * 16)
    offsets = tl.arange(0, BLOCKS)[:, None] * 16 + tl.arange(0, 16)[None, :]
    inside = start + offsets < size
    x = _load(x_ptr, sample, size, start + offsets, pairs)
    start += sample.to(tl.int64) * size
    magnitude = _bf16_magnitude(x)
    block_max = tl.max(magnitude, axis=1, keep_dims=True)

    scale = _round_to_grid(encode * (_float(block_max) * (1.0 / 6.0)), 448.0, -6, 3)
    inverse = tl.div_rn(1.0, tl.where(scale > 0, scale * decode, 1.0))
    element = _round_to_grid(_float(magnitude) * inverse, 6.0, 0, 1)
    return element, _bits(x) & ~_MAGNITUDE, scale, block_max < _EXPONENT, start, offsets, inside


@triton.jit
def _store_operand(
    program: tl.tensor, x_ptr: tl.tensor, out_ptr: tl.tensor, partial_ptr: tl.tensor,
    decode_ptr: tl.tensor, size: tl.tensor, parts: tl.tensor, pairs: tl.tensor, PARTS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    element, sign, scale, finite, start, offsets, inside = _quantize_tile(
        program, x_ptr, partial_ptr, decode_ptr, size, parts, pairs, PARTS, BLOCKS
    )
    value = _bits(element * scale)
    value = tl.where(finite, tl.where(value == 0, 0, value | sign), _NAN)
    tl.store(out_ptr + start + offsets, _float(value), inside)  # exact in bf16


@triton.jit
def operand_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, partial_ptr: tl.tensor, decode_ptr: tl.tensor,
    size: tl.tensor, parts: tl.tensor, pairs: tl.tensor, PARTS: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    _store_operand(
        tl.program_id(0), x_ptr, out_ptr, partial_ptr, decode_ptr, size, parts, pairs, PARTS, BLOCKS
    )


@triton.jit
def group_operand_kernel(
    x_ptr: tl.tensor, w0_ptr: tl.tensor, w1_ptr: tl.tensor, w2_ptr: tl.tensor,
    out_ptr: tl.tensor, w_out_ptr: tl.tensor, partial_ptr: tl.tensor, decode_ptr: tl.tensor,
    samples: tl.tensor, size: tl.tensor, parts: tl.tensor, pairs: tl.tensor, w_size: tl.tensor,
    w_parts: tl.tensor, w_stride: tl.tensor, PARTS: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Store the input's operand, and the weights' as one matrix. Their scales follow its own.

    Each weight reads `w_parts` maxima, which start `w_stride` apart. With 0 they share a scale.
    """
    program, w_tiles = tl.program_id(0), tl.cdiv(w_size, BLOCKS * 16)
    later = program - samples * tl.cdiv(size, BLOCKS * 16)
    if later < 0:
        _store_operand(
            program, x_ptr, out_ptr, partial_ptr, decode_ptr, size, parts, pairs, PARTS, BLOCKS
        )
    else:
        layer = later // w_tiles
        _store_operand(
            later % w_tiles, _nth(layer, w0_ptr, w1_ptr, w2_ptr),
            w_out_ptr + layer.to(tl.int64) * w_size,
            partial_ptr + samples * parts + layer * w_stride, decode_ptr + samples + layer,
            w_size, w_parts, None, PARTS, BLOCKS,
        )  # fmt: skip


@triton.jit
def pack_kernel(
    x_ptr: tl.tensor, codes_ptr: tl.tensor, scales_ptr: tl.tensor, partial_ptr: tl.tensor,
    decode_ptr: tl.tensor, size: tl.tensor, parts: tl.tensor, pairs: tl.tensor, PARTS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Store the codes and the block scales."""
    element, sign, scale, finite, start, offsets, inside = _quantize_tile(
        tl.program_id(0), x_ptr, partial_ptr, decode_ptr, size, parts, pairs, PARTS, BLOCKS
    )
    code = tl.where(element < 2, 2 * element, tl.minimum(element + 2, 7.0)).to(tl.int32)
    code = tl.where(finite & (scale > 0) & (code > 0), code | ((sign >> 28) & 8), 0)
    packed = tl.sum(tl.reshape(code << (4 * (offsets % 2)), (BLOCKS, 8, 2)), axis=2)
    block = start // 16 + tl.arange(0, BLOCKS)[:, None]
    exists = tl.max(inside.to(tl.int32), axis=1, keep_dims=True) > 0
    tl.store(codes_ptr + block * 8 + tl.arange(0, 8)[None, :], packed, exists)
    e4m3 = tl.where(scale < 2.0**-6, (scale * 512).to(tl.int32), (_bits(scale) >> 20) - (120 << 3))
    tl.store(scales_ptr + block, tl.where(finite, e4m3, 0x7F), exists)


@triton.jit
def decode_kernel(
    codes_ptr: tl.tensor, scales_ptr: tl.tensor, out_ptr: tl.tensor, blocks: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Store each code times its block's scale."""
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    place = tl.arange(0, 16)[None, :]
    pair = tl.load(codes_ptr + block * 8 + place // 2, block < blocks, 0).to(tl.int32)
    code = (pair >> (4 * (place % 2))) & 15
    step = (code & 7).to(tl.float32)
    element = tl.maximum(tl.maximum(step * 0.5, step - 2), 2 * step - 8)
    byte = tl.load(scales_ptr + block, block < blocks, 0).to(tl.int32) & 127
    scale = tl.where(byte < 8, byte.to(tl.float32) * 2.0**-9, _float((byte + (120 << 3)) << 20))
    value = tl.where(byte == 127, _NAN, _bits(element * scale) | ((code & 8) << 28))
    tl.store(out_ptr + block * 16 + place, _float(value), block < blocks)  # exact in bf16


@triton.jit
def rescale_kernel(
    sums_ptr: tl.tensor, difference_ptr: tl.tensor, out_ptr: tl.tensor, b0_ptr: tl.tensor,
    b1_ptr: tl.tensor, b2_ptr: tl.tensor, x_scale_ptr: tl.tensor, weight_scale_ptr: tl.tensor,
    rows: tl.tensor, rows_per_sample: tl.tensor, columns: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Store the GEMM's sums times any global scales, plus the bias, rounded once.

    The sums are [rows, layers, columns], and the output is [layers, rows, columns]. Given the
    difference's sums too, those are the mean's, and the output has the rows of both passes.
    """
    across, layer, layers = tl.cdiv(columns, COLUMNS), tl.program_id(1), tl.num_programs(1)
    row = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < rows) & (column < columns)
    read = (row.to(tl.int64) * layers + layer) * columns + column
    y = tl.load(sums_ptr + read, inside).to(tl.float32)
    if x_scale_ptr is not None:
        weight_scale = tl.load(weight_scale_ptr + layer)
        y *= tl.load(x_scale_ptr + row // rows_per_sample, row < rows) * weight_scale
    if b0_ptr is not None:
        bias = tl.load(_nth(layer, b0_ptr, b1_ptr, b2_ptr) + column, column < columns)
        y += bias.to(out_ptr.dtype.element_ty).to(tl.float32)
    if difference_ptr is None:
        tl.store(out_ptr + (layer.to(tl.int64) * rows + row) * columns + column, y, inside)
    else:
        half = tl.load(difference_ptr + read, inside).to(tl.float32)
        if x_scale_ptr is not None:
            scale = tl.load(x_scale_ptr + (rows + row) // rows_per_sample, row < rows)
            half *= scale * weight_scale
        first = 2 * layer.to(tl.int64) * rows + row
        tl.store(out_ptr + first * columns + column, y + half, inside)
        tl.store(out_ptr + (first + rows) * columns + column, y - half, inside)


class TritonKernel(Kernel):
    """The NVFP4 quantizer in Triton, with a bf16 GEMM that accumulates in fp32."""

    runs_groups = True

    def __init__(self) -> None:
        super().__init__("fused Triton")

    def operand_dtype(self, compute_dtype: torch.dtype) -> torch.dtype:
        return torch.bfloat16

    def amax(self, x: Tensor, paired: bool = False) -> Tensor:
        with torch.cuda.device_of(x):
            return _partial_amax(x, paired).view(len(x), -1).amax(dim=1)

    def operand(
        self, x: Tensor, dtype: torch.dtype, amax: Tensor | None = None, paired: bool = False
    ) -> Operand:
        samples, rows, width = x.shape
        size = rows * width
        values = torch.empty_like(x, dtype=dtype)
        global_scale = x.new_empty(samples, dtype=torch.float32)
        with torch.cuda.device_of(x):
            partial = _partial_amax(x, paired) if amax is None else amax
            sizes = size, len(partial) // samples, _pairs(x, paired)
            operand_kernel[(samples * _tiles(size),)](
                x, values, partial, global_scale, *sizes, AMAX_PARTS, TILE_BLOCKS, **OPTIONS
            )
        return Operand(values, global_scale)

    def packed_operand(self, weight: NVFP4Tensor, dtype: torch.dtype) -> Operand:
        codes, scales = weight.codes.contiguous(), weight.scales.contiguous().view(torch.uint8)
        values = codes.new_empty(1, len(codes), 2 * codes.shape[1], dtype=dtype)
        with torch.cuda.device_of(codes):
            decode_kernel[(-(-scales.numel() // TILE_BLOCKS),)](
                codes, scales, values, scales.numel(), TILE_BLOCKS, **OPTIONS
            )
        return Operand(values, weight.global_scale[None])

    def pack(
        self, x: Tensor, amax: Tensor | None, paired: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        samples, rows, width = x.shape
        shapes = [(samples * rows, width // n) for n in (2, BLOCK)]
        codes, scales = (x.new_empty(shape, dtype=torch.uint8) for shape in shapes)
        decode, size = x.new_empty(samples, dtype=torch.float32), rows * width
        with torch.cuda.device_of(x):
            partial = _partial_amax(x, paired) if amax is None else amax
            sizes = size, len(partial) // samples, _pairs(x, paired)
            pack_kernel[(samples * _tiles(size),)](
                x, codes, scales, partial, decode, *sizes, AMAX_PARTS, TILE_BLOCKS, **OPTIONS
            )
        return codes, scales, decode

    def matmul(
        self,
        x: Operand,
        weight: Operand,
        bias: Tensor | None,
        dtype: torch.dtype,
        paired: bool = False,
    ) -> Tensor:
        sums = torch.mm(x.values.flatten(0, 1), weight.values[0].T, out_dtype=torch.float32)
        biases = [] if bias is None else [bias]
        with torch.cuda.device_of(sums):
            return rescale(sums, x.global_scale, weight.global_scale, biases, dtype, paired)[0]

    def both_passes(
        self, mean: Tensor, difference: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        pairs, rows, columns = mean.shape
        y = mean.new_empty(1, 2 * pairs, rows, columns, dtype=dtype)
        biases = _filled([] if bias is None else [bias])
        with torch.cuda.device_of(y):
            _launch_rescale(mean.contiguous(), difference.contiguous(), y, *biases, None, None)
        return y[0]

    def group(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
        dtype: torch.dtype,
        paired: bool = False,
        fused: bool = False,
    ) -> Tensor:
        (samples, rows, width), layers, columns = x.shape, len(weights), weights[0].shape[0]
        size, w_size = rows * width, columns * width
        parts, w_parts = _parts(size), min(_parts(w_size), AMAX_PARTS // (layers if fused else 1))
        maxima = samples * parts + layers * w_parts
        tiles = samples * _tiles(size) + layers * _tiles(w_size)
        partial = x.new_empty(maxima, dtype=torch.float32)
        scales = x.new_empty(samples + layers, dtype=torch.float32)
        values = x.new_empty(samples * rows, width, dtype=torch.bfloat16)
        w_values = x.new_empty(layers * columns, width, dtype=torch.bfloat16)
        inputs, sizes = (x, *_filled(weights)), (samples, size, parts, _pairs(x, paired), w_size)
        with torch.cuda.device_of(x):
            numbers = (*sizes, w_parts, AMAX_TILE)
            launch(group_amax_kernel, (maxima, 1), (*inputs, partial), numbers, warps=8)
            tensors = (*inputs, values, w_values, partial, scales)
            read = (layers * w_parts, 0) if fused else (w_parts, w_parts)
            launch(
                group_operand_kernel, (tiles, 1), tensors, (*sizes, *read, AMAX_PARTS, TILE_BLOCKS)
            )
            sums = torch.mm(values, w_values.T, out_dtype=torch.float32)
            x_scale, weight_scale = scales.split_with_sizes([samples, layers])
            return rescale(sums, x_scale, weight_scale, biases, dtype, paired)


def launch(
    kernel: Any,
    grid: tuple[int, int],
    tensors: Sequence[Any],
    numbers: Sequence[int | None],
    warps: int = 4,
) -> None:
    """Launch a kernel, and from the second time on skip Triton's slow search for its binary.

    The key holds all that Triton specializes on: the numbers, and each dtype and alignment.
    """
    kinds = [t if t is None else (t.dtype, t.data_ptr() % 16) for t in tensors]
    key = (id(kernel), tensors[0].device, grid, *numbers, *kinds)
    if (launcher := _LAUNCHERS.get(key)) is not None:
        launcher(*tensors, *numbers)
    elif binary := kernel[grid](*tensors, *numbers, num_warps=warps, **OPTIONS):
        _LAUNCHERS[key] = binary[(*grid, 1)]  # the interpreter has no binary


def _filled(tensors: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """Fill a kernel's places for a group. Repeating a tensor spares compiling another variant."""
    return ([*tensors] * MOST_LAYERS)[:MOST_LAYERS] or [None] * MOST_LAYERS


def _tiles(size: int) -> int:
    return -(-size // (TILE_BLOCKS * BLOCK))


def _parts(size: int) -> int:
    return min(-(-size // AMAX_TILE), AMAX_PARTS)


def _pairs(x: Tensor, paired: bool) -> int | None:
    return len(x) // 2 if paired else None


def _partial_amax(x: Tensor, paired: bool) -> Tensor:
    """Return maxima [samples * parts]. The largest of a sample's parts is its amax."""
    samples, rows, width = x.shape
    parts = _parts(rows * width)
    partial = x.new_empty(samples * parts, dtype=torch.float32)
    amax_kernel[(samples * parts,)](
        x, partial, rows * width, parts, _pairs(x, paired), AMAX_TILE, num_warps=8, **OPTIONS
    )
    return partial


def rescale(
    sums: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    biases: Sequence[Tensor],
    dtype: torch.dtype,
    paired: bool = False,
) -> Tensor:
    """Scale sums [samples * rows, layers * N] and add biases, as [layers, samples, rows, N]."""
    samples, layers = x_scale.shape[0], weight_scale.shape[0]
    rows, columns = sums.shape[0], sums.shape[1] // layers
    y = sums.new_empty(layers, samples, rows // samples, columns, dtype=dtype)
    halves = sums.chunk(2) if paired else (sums, None)
    _launch_rescale(*halves, y, *_filled(biases), x_scale, weight_scale)
    return y


def _launch_rescale(*tensors: Any) -> None:
    """Launch `rescale_kernel` on its tensors, of which the output is [layers, samples, rows, N]."""
    layers, samples, rows_per_sample, columns = tensors[2].shape
    rows = rows_per_sample * (samples if tensors[1] is None else samples // 2)
    programs = -(-rows // RESCALE_ROWS) * -(-columns // RESCALE_COLUMNS)
    numbers = (rows, rows_per_sample, columns, RESCALE_ROWS, RESCALE_COLUMNS)
    launch(rescale_kernel, (programs, layers), tensors, numbers)
