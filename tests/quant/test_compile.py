"""Each precision on a whole block, in one graph."""

import pytest
import torch
from torch._dynamo.utils import counters

from tests.support.fp4 import relative_error
from videodit import quant
from videodit.bench.block import BlockSize, new_block
from videodit.quant.kernels import int8
from videodit.quant.recipe import Anatomy

RECIPES = {
    "nvfp4_attn_qat": quant.NVFP4AttentionQAT(),
    "static": quant.NVFP4QAT(activation_scale="static", backward="dequantized", include="ffn"),
    "weight_only": quant.NVFP4QAT(weight_only=True, include="ffn"),
    "qk": quant.AttentionQAT(attention="qk"),
    "fp8": quant.FP8(include="ffn"),
    "mxfp4": quant.MXFP4(include="ffn"),
    "int8": quant.Int8QAT(include="ffn"),
}
CASES = [
    pytest.param(name, backend, marks=marks)
    for name in RECIPES
    for backend, marks in [
        ("aot_eager", () if name == "nvfp4_attn_qat" else pytest.mark.ci),
        ("inductor", pytest.mark.long),
    ]
]


def block_and_pass(name, device="cpu"):
    """Return a block in a precision, and a function that gives its output and its gradients."""
    block = new_block(BlockSize("small", 2, 16, 64, 8)).to(device)
    prepared = RECIPES[name].prepare(block, Anatomy(attention="^attn1$"))
    inputs = [torch.randn(2, n, 32, device=device, requires_grad=True) for n in (21, 8, 6)]
    angles = torch.randn(1, 21, 1, 8, device=device).repeat_interleave(2, dim=-1)

    def results():
        out = block(*inputs, (angles.cos(), angles.sin()))
        gradients = torch.autograd.grad(out.square().sum(), [*inputs, *block.parameters()])
        return out.clone(), torch.cat([gradient.flatten() for gradient in gradients])

    if name == "static":
        with prepared.calibrating():
            results()
    return block, results


@pytest.mark.parametrize(("name", "backend"), CASES)
def test_a_block_compiles_with_no_graph_break_and_the_same_results(name, backend):
    block, results = block_and_pass(name)
    expected = results()
    torch.compiler.reset()
    block.compile(backend=backend, fullgraph=True)
    # Inductor sums in another order, which can flip a code.
    tolerance = 1e-6 if backend == "aot_eager" else 1e-2
    assert max(map(relative_error, results(), expected)) < tolerance
    with torch.compiler.set_stance("fail_on_recompile"):
        results()


@pytest.mark.ci
def test_what_int8_keeps_is_made_before_the_graph_first_runs():
    block, results = block_and_pass("int8")
    int8._rotations.cache_clear()
    cached = []

    def backend(graph, inputs):
        cached.append(int8._rotations.cache_info().currsize)
        return graph

    torch.compiler.reset()
    block.compile(backend=backend, fullgraph=True)
    results()
    assert cached == [1]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["nvfp4_attn_qat", "int8"])
def test_a_block_replays_as_a_cuda_graph(name):
    block, results = block_and_pass(name, "cuda")
    expected = results()
    torch.compiler.reset()
    counters.clear()
    block.compile(mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # a warm-up, a recording, and replays
        torch.compiler.cudagraph_mark_step_begin()
        assert max(map(relative_error, results(), expected)) < 5e-2
    assert not counters["inductor"]["cudagraph_skips"]
