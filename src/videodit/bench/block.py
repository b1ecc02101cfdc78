"""What each precision adds to the forward and backward pass of one transformer block."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from rich.table import Table
from torch import nn

from videodit import quant
from videodit.bench.timing import race
from videodit.core.console import console
from videodit.core.device import Compute
from videodit.core.imports import quiet_import
from videodit.models.wan.attention import WanAttentionProcessor
from videodit.models.wan.encoders import TEXT_TOKENS
from videodit.quant.kernels import select_kernel
from videodit.quant.layers import Anatomy, choose_linears
from videodit.quant.linear import swap_linear


@dataclass(frozen=True)
class BlockSize:
    name: str
    heads: int
    head_dim: int
    ffn_dim: int
    text_tokens: int


WAN_1_3B = BlockSize("Wan 1.3B", heads=12, head_dim=128, ffn_dim=8960, text_tokens=512)
ARMS: dict[str, quant.Recipe] = {
    "nvfp4_qat": quant.NVFP4QAT(),
    "nvfp4_qat, reference kernel": quant.NVFP4QAT(kernel="reference"),
    "nvfp4_qat, dequantized backward": quant.NVFP4QAT(backward="dequantized"),
    "attn_qat": quant.AttentionQAT(),
    "nvfp4_attn_qat": quant.NVFP4AttentionQAT(),
    "fp8": quant.FP8(),
    "mxfp4": quant.MXFP4(),
    "int8_qat": quant.Int8QAT(),
}


def bench_block(size: BlockSize, compute: Compute, tokens: int, rounds: int) -> dict[str, Any]:
    """The optimizer is left out: it costs every contender the same, which flatters ratios."""
    dense = _block(size).to(compute.device)
    blocks = {"dense": dense}
    for name, recipe in ARMS.items():
        blocks[name] = copy.deepcopy(dense)
        recipe.prepare(blocks[name], Anatomy(attention="^attn1$"))
    if find_spec("torchao"):
        from videodit.bench.torchao import TorchaoGemm

        blocks["torchao's quantizer"] = block = copy.deepcopy(dense)
        for layer in choose_linears(block, "", None).values():
            swap_linear(layer, TorchaoGemm(compute.dtype))
    steps = {name: _step(block, size, tokens, compute) for name, block in blocks.items()}
    return {
        "suite": "qat",
        "block": size.name,
        "tokens": tokens,
        "device": compute.device_name,
        "compute_dtype": compute.dtype_name,
        "kernel": select_kernel(compute.device).name,
        "torch": torch.__version__,
        "steps": race(steps, compute, rounds),
    }


def print_result(result: dict[str, Any]) -> None:
    console.print(
        "One {block} block, forward and backward, {tokens} tokens, {compute_dtype}, on {device}; "
        "kernel: {kernel}".format(**result)
    )
    table = Table("step", "ms", "over dense", "quartiles", box=None)
    for name, step in result["steps"].items():
        quartiles = f"{step['low']:.2f} to {step['high']:.2f}"
        table.add_row(name, f"{1000 * step['seconds']:.1f}", f"{step['ratio']:.2f}x", quartiles)
    console.print(table)
    if not find_spec("torchao"):
        console.print("torchao is missing, so it was not timed: pip install '.[bench]' adds it")


def _block(size: BlockSize) -> nn.Module:
    with quiet_import():
        from diffusers.models.transformers.transformer_wan import WanTransformerBlock

    width = size.heads * size.head_dim
    block = WanTransformerBlock(width, size.ffn_dim, size.heads, cross_attn_norm=True)
    for attention in (block.attn1, block.attn2):
        attention.set_processor(WanAttentionProcessor(TEXT_TOKENS))
    return block


def _step(block: nn.Module, size: BlockSize, tokens: int, compute: Compute) -> Callable[[], None]:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(1, *shape, device=compute.device, dtype=compute.dtype)

    # As inside a model, gradients flow on into every input.
    width = size.heads * size.head_dim
    inputs = [random(n, width).requires_grad_() for n in (tokens, size.text_tokens, 6)]
    angles = random(tokens, 1, size.head_dim // 2).float().repeat_interleave(2, dim=-1)
    rotary, upstream = (angles.cos(), angles.sin()), random(tokens, width)
    wanted = [*inputs, *block.parameters()]

    def step() -> None:
        with compute.autocast():
            output = block(*inputs, rotary)
        torch.autograd.grad(output, wanted, upstream)

    return step
