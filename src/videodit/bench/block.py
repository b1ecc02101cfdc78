"""What each precision adds to a block's forward and backward pass, beside other libraries' QAT."""

import copy
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from videodit import quant
from videodit.bench.timing import Result, at_most, race, result
from videodit.core.device import Compute
from videodit.core.imports import install_hint, quiet_import
from videodit.models.blocks.wrap import compiled
from videodit.models.sparse.tiles import Tiling
from videodit.models.wan.encoders import TEXT_TOKENS
from videodit.models.wan.forward import WanAttentionProcessor
from videodit.quant.kernels import select_kernel
from videodit.quant.linear import Gemm, Spread, swap_linear
from videodit.quant.recipe import Anatomy, choose_linears

Rounding = Callable[[Tensor], Tensor]
NO_TORCHAO = f"torchao was not timed: {install_hint('bench')}"
QAT = "nvfp4_qat"
PRECISIONS: dict[str, quant.Recipe] = {
    QAT: quant.NVFP4QAT(fused_scales=True),  # as a run has it
    "nvfp4_qat, reference kernel": quant.NVFP4QAT(kernel="reference"),
    "nvfp4_qat, dequantized backward": quant.NVFP4QAT(backward="dequantized"),
    "attn_qat": quant.AttentionQAT(),
    "nvfp4_attn_qat": quant.NVFP4AttentionQAT(),
    "fp8": quant.FP8(),
    "mxfp4": quant.MXFP4(),
    "int8_qat": quant.Int8QAT(),
    "int8_qat, not rotated": quant.Int8QAT(rotate=False),
}


@dataclass(frozen=True)
class BlockSize:
    """The dimensions of a Wan transformer's block, and how many of them it has."""

    name: str
    heads: int
    head_dim: int
    ffn_dim: int
    text_tokens: int
    layers: int = 1


WAN_1_3B = BlockSize("Wan 1.3B", heads=12, head_dim=128, ffn_dim=8960, text_tokens=512, layers=30)


def bench_block(
    size: BlockSize,
    compute: Compute,
    tokens: int,
    rounds: int,
    precisions: Collection[str] = PRECISIONS,
) -> Result:
    """Time one block in each precision. The optimizer is left out: it costs each the same."""
    dense = new_block(size).to(compute.device)
    blocks = {"dense": dense}
    for name in precisions:
        blocks[name] = _sharing_weights(dense)
        PRECISIONS[name].prepare(blocks[name], Anatomy(attention="^attn1$"))
    for name, rounding in (rivals := installed_rivals(compute)).items():
        blocks[name] = _sharing_weights(dense)
        for layer in choose_linears(blocks[name], "", None).values():
            swap_linear(layer, _RivalGemm(rounding))
    runs = {name: block_pass(block, size, tokens, compute) for name, block in blocks.items()}
    steps = race(runs, compute, rounds, held_bytes=sum(p.nbytes for p in dense.parameters()))

    kernel = select_kernel(compute.device).name
    title = f"One {size.name} block, forward and backward, {tokens:,} tokens, by {kernel}"
    notes = [] if find_spec("torchao") else [NO_TORCHAO]
    facts = {"block": size.name, "tokens": tokens, "kernel": kernel, "notes": notes}
    limit = 1.15 if compute.device.type == "cuda" and tokens <= 4096 else 1.05  # launches count
    ours = steps[QAT]
    targets = [
        at_most("QAT over dense", ours["ratio"], limit),
        at_most("QAT's peak memory over dense", ours["bytes"] / steps["dense"]["bytes"], 1.05),
    ]
    if rivals:
        fastest = min(steps[name]["seconds"] for name in rivals)
        targets.append(at_most("QAT over the fastest rival", ours["seconds"] / fastest, 1))
    return result("qat", title, compute, steps, targets, **facts)


def new_block(size: BlockSize) -> nn.Module:
    with quiet_import():
        from diffusers.models.transformers.transformer_wan import WanTransformerBlock

    width = size.heads * size.head_dim
    block = WanTransformerBlock(width, size.ffn_dim, size.heads, cross_attn_norm=True)
    for attention in (block.attn1, block.attn2):
        attention.set_processor(WanAttentionProcessor(TEXT_TOKENS))
    return block


def block_pass(
    block: nn.Module,
    size: BlockSize,
    tokens: int,
    compute: Compute,
    backward: bool = True,
    batch: int = 1,
    tiling: Tiling | None = None,
) -> Callable[[], None]:
    """Return a function that runs the block on random inputs, and then its backward pass."""

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(batch, *shape, device=compute.device, dtype=compute.dtype)

    # As inside a model, gradients flow on into every input.
    width = size.heads * size.head_dim
    inputs = [random(n, width).requires_grad_() for n in (tokens, size.text_tokens, 6)]
    angles = random(tokens, 1, size.head_dim // 2)[:1].float().repeat_interleave(2, dim=-1)
    rotary, upstream = (angles.cos(), angles.sin()), random(tokens, width)
    wanted = [*inputs, *(p for p in block.parameters() if p.requires_grad)]

    def step() -> None:
        with compute.autocast(), torch.set_grad_enabled(backward):
            output = block(*inputs, rotary if tiling is None else (*rotary, tiling))
        if backward:
            torch.autograd.grad(output, wanted, upstream)

    return step


def _sharing_weights(block: nn.Module) -> nn.Module:
    return copy.deepcopy(block, {id(parameter): parameter for parameter in block.parameters()})


def installed_rivals(compute: Compute) -> dict[str, Rounding]:
    """Return the NVFP4 rounding of each installed library, by the name to print."""
    found = {}
    if find_spec("torchao"):
        found["torchao's quantizer"] = rounding = _torchao(compute.dtype)
        found["torchao's quantizer, compiled"] = compiled(rounding)
    # Compiling it gains nothing. On a GPU it has faster kernels than this, which would be unfair.
    if find_spec("modelopt") and compute.device.type == "cpu":
        found["ModelOpt's quantizer"] = _modelopt(compute.dtype)
    return found


class _RivalGemm(Gemm):
    """An ordinary GEMM behind another library's quantizer. Their QAT layers need certain GPUs."""

    input_group = 1  # q, k and v share their rounded input, as ours do

    def __init__(self, rounding: Rounding) -> None:
        self._round = rounding

    def quantize_input(self, x: Tensor, spread: Spread) -> Tensor:
        return _FakeQuantize.apply(x, self._round)

    def __call__(
        self,
        x: Tensor,
        quantized: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        spread: Spread,
    ) -> Tensor:
        return F.linear(quantized, self.quantize_input(weight, spread), bias)


def _torchao(dtype: torch.dtype) -> Rounding:
    with quiet_import():
        from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    def rounded(rows: Tensor) -> Tensor:
        rows = rows.to(torch.bfloat16).contiguous()
        scale = per_tensor_amax_to_scale(rows.abs().amax())
        return NVFP4Tensor.to_nvfp4(rows, per_tensor_scale=scale).dequantize(dtype)

    return rounded


def _modelopt(dtype: torch.dtype) -> Rounding:
    with quiet_import(), warnings.catch_warnings(action="ignore"):
        from modelopt.torch.quantization.qtensor import NVFP4QTensor

    def rounded(rows: Tensor) -> Tensor:
        codes, scales, overall = NVFP4QTensor.quantize(rows.to(torch.bfloat16).contiguous(), 16)
        return codes.dequantize(dtype, scale=scales, double_scale=overall, block_sizes={-1: 16})

    return rounded


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rounding: Rounding) -> Tensor:
        return rounding(x.detach().flatten(0, -2)).view(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
