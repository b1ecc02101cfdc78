"""Each precision on a whole block, in one graph."""

import pytest
import torch

from tests.support.fp4 import relative_error
from videodit import quant
from videodit.bench.block import BlockSize, new_block
from videodit.quant.layers import Anatomy

RECIPES = {
    "nvfp4_attn_qat": quant.NVFP4AttentionQAT(),
    "static": quant.NVFP4QAT(activation_scale="static", backward="dequantized", include="ffn"),
    "weight_only": quant.NVFP4QAT(weight_only=True, include="ffn"),
    "qk": quant.AttentionQAT(attention="qk"),
    "fp8": quant.FP8(include="ffn"),
    "mxfp4": quant.MXFP4(include="ffn"),
    "int8": quant.Int8QAT(include="ffn", rotate=True),
}
CASES = [
    pytest.param(name, backend, marks=marks)
    for name in RECIPES
    for backend, marks in [
        ("aot_eager", () if name == "nvfp4_attn_qat" else pytest.mark.ci),
        ("inductor", pytest.mark.long),
    ]
]


@pytest.mark.parametrize(("name", "backend"), CASES)
def test_a_block_compiles_with_no_graph_break_and_the_same_results(name, backend):
    block = new_block(BlockSize("small", 2, 16, 64, 8))
    prepared = RECIPES[name].prepare(block, Anatomy(attention="^attn1$"))
    inputs = [torch.randn(2, n, 32, requires_grad=True) for n in (21, 8, 6)]
    angles = torch.randn(1, 21, 1, 8).repeat_interleave(2, dim=-1)

    def results():
        out = block(*inputs, (angles.cos(), angles.sin()))
        gradients = torch.autograd.grad(out.square().sum(), [*inputs, *block.parameters()])
        return out, torch.cat([gradient.flatten() for gradient in gradients])

    if name == "static":
        with prepared.calibrating():
            results()
    expected = results()
    torch.compiler.reset()
    block.compile(backend=backend, fullgraph=True)
    # Inductor sums in another order, which can flip a code.
    tolerance = 1e-6 if backend == "aot_eager" else 1e-2
    assert max(map(relative_error, results(), expected)) < tolerance
    with torch.compiler.set_stance("fail_on_recompile"):
        results()
