"""The order in which Blackwell reads block scales: tiles of 128 rows by 4, each 32 by 4 by 4."""

from torch import Tensor

from videodit.quant.products import pad_to


def swizzled_shape(rows: int, columns: int) -> tuple[int, int]:
    return (rows + 127) // 128 * 128, (columns + 3) // 4 * 4


def swizzle(scales: Tensor) -> Tensor:
    """Reorder row-major uint8 [..., rows, columns], padding it with zeros to `swizzled_shape`."""
    padded = pad_to(pad_to(scales, 4), 128, -2)
    tiles = padded.reshape(-1, 4, 32, padded.shape[-1] // 4, 4)
    return tiles.transpose(1, 3).reshape(padded.shape)


def unswizzle(scales: Tensor) -> Tensor:
    """Undo `swizzle`'s order, and keep its padding."""
    tiles = scales.reshape(-1, scales.shape[-1] // 4, 32, 4, 4)
    return tiles.transpose(1, 3).reshape(scales.shape)
