"""The GPU kernels without a GPU: run in Triton's interpreter, and compiled for real targets."""

import os
import subprocess
import sys
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from tests.support.runs import ROOT
from videodit import quant
from videodit.bench.block import BlockSize, block_pass, new_block
from videodit.core.device import Compute
from videodit.quant.recipe import Anatomy

pytestmark = pytest.mark.ci


class Launch(NamedTuple):
    binary: str
    grid: tuple
    arguments: tuple

    def summary(self):
        arguments = [(x.shape, x.dtype) if torch.is_tensor(x) else x for x in self.arguments]
        return self.binary, self.grid, arguments


def test_the_kernel_tests_pass_in_the_interpreter():
    files = [f"tests/quant/{name}.py" for name in ("test_kernels", "test_rounding", "interpreted")]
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

    from videodit.quant.kernels import fp8_triton, int8_triton, rounding_triton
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
    build(kernels.rescale_kernel, difference_ptr=None, ROWS=8, COLUMNS=512)  # and not paired
    build(kernels.group_amax_kernel, pairs=None, TILE=kernels.AMAX_TILE)
    build(kernels.decode_kernel, BLOCKS=kernels.TILE_BLOCKS)
    build(int8_triton.round_rows_kernel, {"codes_ptr": "*i8"}, TILE=int8_triton.TILE)
    build(int8_triton.rescale_rows_kernel, {"sums_ptr": "*i32"}, ROWS=8, COLUMNS=512)
    build(fp8_triton.cast_kernel, LARGEST=448.0, BIAS=7, MANTISSA=3, SIDE=fp8_triton.SIDE)
    build(kernels.group_amax_kernel, TILE=kernels.AMAX_TILE)
    # Rounding takes only fp32, so the two dtypes' turns go to its two branches.
    names = ("FIRST", "COUNT", "LARGEST", "LEAST_EXPONENT", "MANTISSA", "TRIED")
    grid = (-2, 9, 6, 0, 1, 16) if dtype == "fp32" else (0, 0, 448, -6, 3, 1)
    constants = dict(zip(names, grid, strict=True), ROWS=rounding_triton.ROWS)
    ptx = build(rounding_triton.round_block_kernel, **constants)
    assert not any(rough in ptx for rough in ("fma.", "div.full", "div.approx", ".ftz"))
    for kernel in (kernels.operand_kernel, kernels.group_operand_kernel):
        ptx = build(kernel, PARTS=kernels.AMAX_PARTS, BLOCKS=kernels.TILE_BLOCKS)
        assert "div.rn.f32" in ptx
        assert not any(rough in ptx for rough in ("div.full", "div.approx", "rcp.approx", ".ftz"))


@pytest.fixture
def launches(monkeypatch):
    """Has Triton's own front end compile for an H100, and lists the launches in place of a GPU."""
    import triton
    from triton.backends.compiler import GPUTarget

    from videodit.quant.kernels import triton as kernels

    def launcher(source, metadata):
        return lambda *arguments: seen.append(Launch(metadata.hash, arguments[:3], arguments[9:]))

    def mm(a, b, out_dtype):
        seen.append(Launch("mm", (), ()))
        return a.new_zeros(len(a), b.shape[1], dtype=out_dtype)

    seen, handles, limits = [], (None, None, 0, 0, 1024), {"max_shared_mem": 2**17}
    driver = SimpleNamespace(
        launcher_cls=launcher,
        utils=SimpleNamespace(
            load_binary=lambda *_: handles, get_device_properties=lambda _: limits
        ),
        get_current_device=lambda: driver.launcher_cls,  # Triton keeps binaries by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(torch, "mm", mm)
    monkeypatch.setattr(kernels, "_LAUNCHERS", {})
    monkeypatch.setattr("videodit.quant.kernels.select_kernel", lambda *_: kernels.TritonKernel())
    return seen


def test_a_block_takes_28_launches_and_repeats_them_exactly(launches):
    size = BlockSize("small", 2, 16, 64, 16)
    quant.NVFP4QAT().prepare(block := new_block(size), Anatomy())
    run = block_pass(block, size, 32, Compute(torch.device("cpu"), torch.bfloat16))
    run()
    run()  # by the launchers that the first pass kept
    assert len(launches) == 2 * 28
    assert [each.summary() for each in launches[:28]] == [each.summary() for each in launches[28:]]


def test_a_pair_takes_no_more_launches_than_one_pass(launches):
    quant.prepare(layer := torch.nn.Linear(32, 16))
    with quant.paired(layer):
        layer(torch.randn(2, 16, 32))
    assert len(launches) == 4


def test_a_kept_launcher_is_not_used_on_a_tensor_that_it_was_not_compiled_for(launches):
    from videodit.quant.kernels.triton import TritonKernel

    x, memory = torch.randn(1, 16, 32), torch.randn(16 * 32 + 1)
    for weight in (memory[:-1], memory[1:], memory[:-1].bfloat16()):
        TritonKernel().group(x, [weight.view(16, 32)], [], torch.float32)
    assert len({launch.binary for launch in launches[::4]}) == 3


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
