"""Packing the weights that serving engines fuse under one global scale.

An engine joins q, k and v into one matrix, which can have only one. vLLM takes the largest and
rescales nothing, so layers with scales of their own would come out too large.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from videodit.core.chunks import Lazy
from videodit.quant.nvfp4 import NVFP4Tensor, quantize_nvfp4, reference_amax
from videodit.quant.storage import Weight, values_of


def with_fused_scales(weights: Lazy[Weight], groups: Iterable[Sequence[str]]) -> Lazy[Weight]:
    """Return the weights, with the layers of each group packed under one global scale.

    A group that is packed so already keeps its codes. One weight is held at a time.
    """
    fused = dict(weights)
    for group in groups:
        own = {f"{layer}.weight": weights[f"{layer}.weight"] for layer in group}
        amax = cache(partial(_shared_amax, list(own.values())))
        fused |= {name: partial(_packed, read, amax) for name, read in own.items()}
    return fused


def _shared_amax(reads: Sequence[Callable[[], Weight]]) -> Tensor | None:
    """Return the amax of all the weights, or None if they are packed under one scale."""
    maxima, scales = [], set[float | None]()
    for read in reads:
        weight = read()
        maxima.append(reference_amax(values_of(weight)[None]))
        scales.add(float(weight.global_scale) if isinstance(weight, NVFP4Tensor) else None)
    return None if len(scales) == 1 and None not in scales else torch.stack(maxima).amax(dim=0)


def _packed(read: Callable[[], Weight], shared_amax: Callable[[], Tensor | None]) -> Weight:
    amax = shared_amax()
    return read() if amax is None else quantize_nvfp4(values_of(read()), amax)
