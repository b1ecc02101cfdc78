import json
import os
import subprocess
import sys

import pytest
import torch

from tests.support import flashinfer as stand_in
from tests.support.fp4 import GOLDEN, relative_error
from tests.support.linears import bf16_randn, linear, products
from tests.support.runs import QAT, ROOT, series, train
from videodit import UserError
from videodit.quant import NVFP4QAT, paired
from videodit.quant.kernels import flashinfer as backend
from videodit.quant.kernels import select
from videodit.quant.nvfp4 import swizzle, unswizzle

CPU = torch.device("cpu")


@pytest.fixture
def blackwell(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", stand_in)
    monkeypatch.setattr(select, "has_fp4_units", lambda device: True)
    select.select_kernel.cache_clear()
    stand_in.CALLS.clear()
    yield
    select.select_kernel.cache_clear()


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "stand-in":
        request.getfixturevalue("blackwell")
        return "cpu"
    pytest.importorskip("flashinfer")
    if not select.has_fp4_units(torch.device("cuda")):
        pytest.skip("needs a Blackwell GPU")
    return "cuda"


def test_the_swizzle_against_torchaos():
    found = swizzle(GOLDEN["swizzle.linear"])
    assert torch.equal(found.flatten(), GOLDEN["swizzle.blocked"])
    assert torch.equal(unswizzle(found)[:144, :6], GOLDEN["swizzle.linear"])


OPTIONS = [{}, {"activation_scale": "unit"}, {"backward": "dequantized"}]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(128, 64, 32), (363, 200, 150)])
def test_against_the_reference_with_shapes_padded_as_needed(
    device, tokens, inputs, outputs, options
):
    x, grad = (bf16_randn(2, tokens, n, device=device) for n in (inputs, outputs))
    x[1] *= 32
    results = []
    for kernel in ("flashinfer", "reference"):
        torch.manual_seed(1)
        layer, _ = linear("nvfp4_qat", inputs, outputs, device, kernel=kernel, **options)
        results.append(products(layer, x, grad))
    for found, expected in zip(*results, strict=True):
        assert relative_error(found[0], expected[0]) < backend.TOLERANCE


@pytest.mark.parametrize("options", OPTIONS)
def test_pairs_against_the_reference(device, options):
    x, grad = (bf16_randn(4, 131, n, device=device) for n in (200, 150))
    x[2:] = x[:2] + 0.1 * x[2:]
    results = []
    for kernel in ("flashinfer", "reference"):
        torch.manual_seed(1)
        layer, _ = linear("nvfp4_qat", 200, 150, device, kernel=kernel, **options)
        with paired(layer):
            y, *gradients = products(layer, x, grad)
        results.append([y, y[:2] - y[2:], *gradients])
    assert max(map(relative_error, *results)) < backend.TOLERANCE


def test_it_compiles_to_one_graph(device):
    layer, _ = linear("nvfp4_qat", 48, 40, device)
    x, grad = bf16_randn(2, 20, 48, device=device), bf16_randn(2, 20, 40, device=device)
    expected = products(layer, x, grad)
    torch.compiler.reset()
    layer.compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(products(layer, x, grad), expected)


def test_auto_takes_it_and_says_so_and_weights_never_reach_its_quantizer(blackwell, capsys):
    train("run", *QAT, "trainer.max_steps=1", "precision.layers=ffn")
    assert "on FP4 units, kernel: flashinfer" in capsys.readouterr().out
    names = [name for name, *_ in stand_in.CALLS]
    checks, paired_checks, layers = 2, 2, 4
    assert names.count("nvfp4_quantize") == names.count("mm_fp4") - paired_checks == checks + layers
    assert list(series("run")) == [1]


def test_weight_only_needs_no_fp4_gemm(blackwell):
    layer, _ = linear("nvfp4_qat", weight_only=True)
    layer(torch.randn(1, 3, 64))
    assert stand_in.CALLS == []


def test_a_backend_with_another_layout_fails_its_check(blackwell, monkeypatch):
    monkeypatch.setattr(backend, "swizzle", lambda scales: unswizzle(swizzle(scales)))
    with pytest.raises(UserError, match="from the reference's"):
        NVFP4QAT(kernel="flashinfer").describe(CPU)
    assert "and not flashinfer, because its results are" in NVFP4QAT().describe(CPU)


def test_asking_for_it_without_blackwell_is_an_error_before_the_folder_is_made(tmp_path):
    with pytest.raises(UserError, match="needs a Blackwell GPU"):
        train("run", *QAT, "precision.kernel=flashinfer")
    assert not (tmp_path / "run").exists()


@pytest.mark.ci
def test_our_calls_bind_to_the_real_packages_signatures(blackwell, tmp_path):
    select.select_kernel(CPU, "flashinfer")
    code = """
import flashinfer, inspect, json, sys
assert hasattr(flashinfer.SfLayout, "layout_128x4")
for name, count, options in json.loads(sys.argv[1]):
    signature = inspect.signature(getattr(flashinfer, name))
    bound = signature.bind(*range(count), **dict.fromkeys(options))
    print(*list(bound.arguments)[:count])
"""
    environment = {"PYTHONPATH": str(ROOT / ".venv/flashinfer"), "FLASHINFER_NO_DOWNLOAD": "1"}
    environment |= {"FLASHINFER_WORKSPACE_BASE": str(tmp_path)}
    command = [sys.executable, "-c", code, json.dumps(stand_in.CALLS)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert set(done.stdout.splitlines()) == {
        "a a_global_sf",
        "a b a_descale b_descale alpha out_dtype",
    }, done.stderr
