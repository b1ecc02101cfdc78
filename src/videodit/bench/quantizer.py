"""The NVFP4 quantizer alone, beside a copy, which is the least that reading a tensor can cost."""

from functools import partial

import torch

from videodit.bench.block import BlockSize
from videodit.bench.results import Result, at_most, result
from videodit.bench.timing import race
from videodit.core.device import Compute
from videodit.quant.kernels import select_kernel


def bench_quantizer(size: BlockSize, compute: Compute, rounds: int) -> Result:
    weight = torch.randn(1, size.ffn_dim, size.heads * size.head_dim, device=compute.device)
    kernel = select_kernel(compute.device)
    dtype = kernel.operand_dtype(compute.dtype)
    quantize = partial(kernel.operand, weight, dtype)
    steps = race({"an fp32 copy": weight.clone, "quantizer": quantize}, compute, rounds)
    title = f"Quantizing an fp32 weight of {weight.shape[1]}x{weight.shape[2]}, by {kernel.name}"
    targets = [at_most("the quantizer over a copy", steps["quantizer"]["ratio"], 2.5)]
    return result("quantizer", title, compute, steps, targets, kernel=kernel.name)
