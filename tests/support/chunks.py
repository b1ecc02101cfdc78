"""Tensors cut as strategies cut them."""

from itertools import pairwise

from videodit.core.chunks import Chunk, Region


def flat_pieces(tensor, cuts):
    """Views of the stretches between the cuts, as ZeRO holds them."""
    ends = [0, *sorted(cut % (tensor.numel() + 1) for cut in cuts), tensor.numel()]
    for start, stop in pairwise(ends):
        for region in Region.stretch("w", tensor.shape, start, stop):
            values = tensor.view(-1)[start : start + region.size]
            yield Chunk(region, values.view(len(region.rows), len(region.columns)))
            start += region.size
