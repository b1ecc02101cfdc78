"""The benchmark suites by name, and those that are too small for a file of their own."""

import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from torch.nn import functional as F

from videodit.bench import block, data, serving, sparse, step
from videodit.bench.block import BlockSize
from videodit.bench.timing import CPU, Result, at_most, print_result, race, result
from videodit.core.device import Compute
from videodit.files.atomic import flush
from videodit.files.cache import cache_dir
from videodit.files.tensor_files import save_tensors
from videodit.quant import fp4_attention
from videodit.quant.attention import select_attention
from videodit.quant.kernels import select_kernel
from videodit.quant.kernels.rounding import RoundBlock, round_block, select_rounding
from videodit.quant.nvfp4 import BLOCK, NVFP4Grid

_ATTENTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "SDPA": F.scaled_dot_product_attention,
    "FP4 Q, K, P and V": fp4_attention,
    "FP4 Q and K": partial(fp4_attention, operands="qk"),
}
_COMMANDS = ("--help", "train optim.lrr=1", "train optim.lr=-1", "train data.frames=16")


def run_suite(name: str, compute: Compute, tokens: Sequence[int], rounds: int) -> Iterator[Result]:
    """Run a suite, and print and yield each result as soon as it is measured."""
    if name == "data":
        data.print_result(found := data.bench_data(data.REAL_SIZES, rounds))
        yield found
        return
    for found in _results(name, compute, tokens, rounds):
        print_result(found)
        yield found


def _results(name: str, compute: Compute, tokens: Sequence[int], rounds: int) -> Iterator[Result]:
    size = block.WAN_1_3B
    match name:
        case "qat":
            yield from (block.bench_block(size, compute, n, rounds) for n in tokens)
        case "nvfp4":
            yield from (block.bench_block(size, compute, n, rounds, [block.QAT]) for n in tokens)
        case "forward":
            yield from (serving.bench_forward(size, compute, n, rounds) for n in tokens)
            yield serving.bench_forward(serving.NANO, compute, serving.NANO_TOKENS, rounds)
        case "paired":
            for n in tokens:
                yield from serving.bench_paired(size, compute, n, rounds)
        case "lora":
            yield from (serving.bench_lora(size, compute, n, rounds) for n in tokens)
        case "attention":
            yield from (_bench_attention(size, compute, n, rounds) for n in tokens)
        case "sparse":
            yield from (sparse.bench_sparse(size, compute, n, rounds) for n in tokens)
        case "quantizer":
            yield _bench_quantizer(size, compute, rounds)
        case "rounding":
            yield _bench_rounding(size, compute, rounds)
        case "step":
            yield step.bench_nano_step(compute, rounds)
            yield from (step.bench_block_step(size, compute, n, rounds) for n in tokens)
        case "model" | "tuned":
            yield step.bench_model(size, compute, rounds, tuned=name == "tuned")
        case "save":
            yield _bench_save(size, rounds)
        case "startup":
            yield _bench_startup(rounds)


def _bench_attention(size: BlockSize, compute: Compute, tokens: int, rounds: int) -> Result:
    """Measure FP4 attention's time and memory beside SDPA's, forward and backward."""
    shape = (4, 1, size.heads, tokens, size.head_dim)
    upstream, *inputs = torch.randn(shape, device=compute.device, dtype=compute.dtype)
    inputs = [x.requires_grad_() for x in inputs]

    def both_passes(attend: Callable[..., torch.Tensor]) -> None:
        torch.autograd.grad(attend(*inputs), inputs, upstream)

    steps = {name: partial(both_passes, attend) for name, attend in _ATTENTIONS.items()}
    results = race(steps, compute, rounds, held_bytes=0)
    kernel = select_attention(compute.device).name
    title = (
        f"The self-attention of {size.name}, forward and backward, {tokens:,} tokens, by {kernel}"
    )
    facts = {"block": size.name, "tokens": tokens, "kernel": kernel}
    return result("attention", title, compute, results, [], **facts)


def _bench_quantizer(size: BlockSize, compute: Compute, rounds: int) -> Result:
    """Time the NVFP4 quantizer beside a copy, which is the least that reading a tensor can cost."""
    weight = torch.randn(1, size.ffn_dim, size.heads * size.head_dim, device=compute.device)
    kernel = select_kernel(compute.device)
    dtype = kernel.operand_dtype(compute.dtype)
    quantize = partial(kernel.operand, weight, dtype)
    steps = race({"an fp32 copy": weight.clone, "quantizer": quantize}, compute, rounds)
    title = f"Quantizing an fp32 weight of {weight.shape[1]}x{weight.shape[2]}, by {kernel.name}"
    targets = [at_most("the quantizer over a copy", steps["quantizer"]["ratio"], 2.5)]
    return result("quantizer", title, compute, steps, targets, kernel=kernel.name)


def _bench_rounding(size: BlockSize, compute: Compute, rounds: int) -> Result:
    """Time calibration's rounding of 16 columns to NVFP4, beside its reference."""
    weight = torch.randn(BLOCK, size.ffn_dim, device=compute.device)
    grid, feedback = NVFP4Grid(weight.abs().max()), 0.1 * weight[:, :BLOCK]
    cost, scales = weight.new_ones(BLOCK), weight.new_empty(size.ffn_dim)

    def run(kernel: RoundBlock) -> None:
        kernel(grid, weight.clone(), weight.clone(), feedback, cost, scales)

    kernels = {"PyTorch": round_block, "fused": select_rounding(weight, grid)}
    steps = race({name: partial(run, kernel) for name, kernel in kernels.items()}, compute, rounds)
    title = f"Rounding {BLOCK} columns of {size.ffn_dim:,} rows, with the search of their scales"
    targets = [at_most("fused rounding over PyTorch's", steps["fused"]["ratio"], 0.25)]
    return result("rounding", title, compute, steps, targets)


def _bench_save(size: BlockSize, rounds: int) -> Result:
    """Time writing and flushing a block's weights and moments, on the disk of the cache."""
    weights = block.new_block(size).state_dict()
    tensors = {f"{name}.{n}": torch.randn_like(w) for name, w in weights.items() for n in range(3)}
    with TemporaryDirectory(dir=cache_dir("")) as folder:
        path = Path(folder, "block.safetensors")

        def save(write: Callable[[], object]) -> None:
            write()
            flush(path)
            path.unlink()

        theirs, ours = lambda: save_file(tensors, path), lambda: save_tensors(path, tensors.items())
        saves = {"safetensors' own": partial(save, theirs), "with checksums": partial(save, ours)}
        steps = race(saves, CPU, rounds)
    mib, ratio = sum(x.nbytes for x in tensors.values()) / 2**20, steps["with checksums"]["ratio"]
    targets = [at_most("a save with checksums over one without", ratio, 1.05)]
    return result("save", f"Saving {mib:,.0f} MiB of {size.name}", CPU, steps, targets)


def _bench_startup(rounds: int) -> Result:
    """Time how long a user waits for help or for a config error, beside importing torch."""
    commands = {"import torch": ["-c", "import torch"]}
    commands |= {f"videodit {text}": ["-m", "videodit", *text.split()] for text in _COMMANDS}
    runs = {
        name: partial(subprocess.run, [sys.executable, *words], capture_output=True)
        for name, words in commands.items()
    }
    steps = race(runs, CPU, rounds)
    slowest = max(step["ratio"] for name, step in steps.items() if name != "import torch")
    targets = [at_most("the slowest over importing torch", slowest, 1)]
    return result("startup", "A new process", CPU, steps, targets)
