"""The GPU kernels without a GPU: run in Triton's interpreter, and compiled for real targets."""

import os
import subprocess
import sys

import pytest

from tests.support.runs import ROOT

pytestmark = pytest.mark.ci


def test_the_kernel_tests_pass_in_the_interpreter():
    files = ["tests/quant/test_kernels.py", "tests/quant/interpreted_rescale.py"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-k", "interpreted", *files],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout
    assert "skipped" not in result.stdout


@pytest.mark.parametrize("capability", [80, 90, 100])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_kernels_compile_with_exact_divisions(capability, dtype):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from videodit.quant.kernels import triton as kernels

    def build(kernel, **constants):
        pointers = {"x_ptr": f"*{dtype}", "out_ptr": "*bf16"}
        signature = {
            name: pointers.get(name, "*fp32" if name.endswith("_ptr") else "i32")
            for name in kernel.arg_names
        } | dict.fromkeys(constants, "constexpr")
        source = ASTSource(kernel, signature, constants)
        compiled = triton.compile(
            source, target=GPUTarget("cuda", capability, 32), options=kernels.OPTIONS
        )
        assert compiled.asm["cubin"]
        return compiled.asm["ptx"]

    build(kernels.amax_kernel, TILE=kernels.AMAX_TILE)
    build(kernels.rescale_kernel, ROWS=kernels.RESCALE_ROWS, COLUMNS=kernels.RESCALE_COLUMNS)
    ptx = build(kernels.operand_kernel, PARTS=kernels.AMAX_PARTS, BLOCKS=kernels.TILE_BLOCKS)
    assert "div.rn.f32" in ptx
    assert not any(inexact in ptx for inexact in ("div.full", "div.approx", "rcp.approx", ".ftz"))
