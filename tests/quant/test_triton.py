"""The GPU kernels without a GPU: run in Triton's interpreter, and compiled for real targets."""

import os
import subprocess
import sys

import pytest

from tests.support.runs import ROOT

pytestmark = pytest.mark.ci


def test_the_kernel_tests_pass_in_the_interpreter():
    files = ["tests/quant/test_kernels.py", "tests/quant/interpreted.py"]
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

    from videodit.quant.kernels import fp8_triton, int8_triton
    from videodit.quant.kernels import triton as kernels

    def build(kernel, types=(), **constants):
        pointers = {
            "x_ptr": f"*{dtype}",
            "out_ptr": "*bf16",
            "codes_ptr": "*u8",
            "scales_ptr": "*u8",
        } | dict(types)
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

    build(kernels.pack_kernel, PARTS=kernels.AMAX_PARTS, BLOCKS=kernels.TILE_BLOCKS)
    build(kernels.amax_kernel, TILE=kernels.AMAX_TILE)
    build(kernels.rescale_kernel, ROWS=kernels.RESCALE_ROWS, COLUMNS=kernels.RESCALE_COLUMNS)
    build(kernels.decode_kernel, BLOCKS=kernels.TILE_BLOCKS)
    build(int8_triton.round_rows_kernel, {"codes_ptr": "*i8"}, TILE=int8_triton.TILE)
    build(int8_triton.rescale_rows_kernel, {"sums_ptr": "*i32"}, ROWS=8, COLUMNS=512)
    build(fp8_triton.cast_kernel, LARGEST=448.0, BIAS=7, MANTISSA=3, SIDE=fp8_triton.SIDE)
    ptx = build(kernels.operand_kernel, PARTS=kernels.AMAX_PARTS, BLOCKS=kernels.TILE_BLOCKS)
    assert "div.rn.f32" in ptx
    assert not any(inexact in ptx for inexact in ("div.full", "div.approx", "rcp.approx", ".ftz"))


@pytest.mark.parametrize(
    ("capability", "memory"),
    [
        (80, 99),
        (90, 227),
        (100, 227),
    ],
)
def test_the_attention_kernels_compile_and_fit_in_shared_memory(capability, memory):
    """99 KiB is what the smallest cards since Ampere allow."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from videodit.quant.kernels import triton_attention as kernels

    constants = {"WIDTH": 128, "QUERIES": kernels.QUERIES, "KEYS": kernels.KEYS}
    types = dict.fromkeys(["plain_ptr", "peak_ptr", "total_ptr", "delta_ptr"], "*fp32")
    types |= {"queries": "i32", "keys": "i32", "scale": "fp32"} | dict.fromkeys(
        constants, "constexpr"
    )
    for kernel in (
        kernels.forward_kernel,
        kernels.query_gradient_kernel,
        kernels.key_gradient_kernel,
    ):
        source = ASTSource(kernel, {n: types.get(n, "*bf16") for n in kernel.arg_names}, constants)
        target = GPUTarget("cuda", capability, 32)
        compiled = triton.compile(source, target=target, options=kernels.LAUNCH)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= memory * 1024
