"""An adapter beside frozen weights that are held in FP8, NVFP4 or INT8."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.nn import functional as F

from tests.support.fp4 import relative_error
from tests.support.runs import callback, exported_weights, series, train
from videodit import quant
from videodit.cli.main import main
from videodit.lora.layer import adapt, pack, swap_for_base


def as_fp8(weight):
    scale = weight.abs().amax(dim=1, keepdim=True) / 448
    return (weight / scale).to(torch.float8_e4m3fn).float() * scale


@pytest.mark.parametrize(
    ("form", "rounded"),
    [("fp8", as_fp8), ("nvfp4", lambda w: quant.quantize_nvfp4(w).dequantize())],
)
def test_an_update_far_below_the_grids_spacing_still_counts(form, rounded):
    layer, x = nn.Linear(64, 32), torch.randn(5, 64, requires_grad=True)
    weight = layer.weight.detach().bfloat16().float()
    adapt(layer, rank=4, scale=2.0)
    down, up = (nn.init.normal_(factor, std=1e-2) for factor in layer.lora())
    swap_for_base(layer, form)
    layer.hold(pack(weight, form))
    results = [
        [y, *torch.autograd.grad(y.square().sum(), [x, down, up])]
        for y in (layer(x), F.linear(x, rounded(weight) + 2 * up @ down, layer.bias))
    ]
    assert max(map(relative_error, *results)) < 1e-5


def test_an_int8_base_gives_the_dense_results_within_its_rounding():
    layer, x = nn.Linear(256, 32), torch.randn(40, 256, requires_grad=True)
    weight = layer.weight.detach()
    adapt(layer, rank=4, scale=2.0)
    down, up = (nn.init.normal_(factor, std=0.1) for factor in layer.lora())
    swap_for_base(layer, "int8")
    layer.hold(pack(weight, "int8"))
    results = [
        [y, *torch.autograd.grad(y.square().sum(), [x, down, up])]
        for y in (layer(x), F.linear(x, weight + 2 * up @ down, layer.bias))
    ]
    assert 1e-3 < max(map(relative_error, *results)) < 0.012


class Held(Callback):
    def on_train_end(self, trainer, module):
        ffn = module.student.transformer.blocks[0].ffn.net[2]
        tensors = [*ffn.buffers(), *(p for name, p in ffn.named_parameters() if name == "weight")]
        Held.bits = 8 * sum(t.nbytes for t in tensors) / (ffn.in_features * ffn.out_features)
        Held.encoders = set(vars(trainer.datamodule.encoder.encoders)) & {"codec", "text"}


@pytest.mark.parametrize(
    ("form", "bits"),
    [("auto", 16), ("nvfp4", 4.5), ("int8", 8.33), pytest.param("fp8", 8.33, marks=pytest.mark.ci)],
)
def test_the_base_takes_its_formats_bits_and_the_run_resumes_exactly(shared, form, bits):
    base = [*shared, "adapter=lora", f"adapter.base={form}", "precision.compute_dtype=bf16"]
    base += ["data.global_batch_size=1", "trainer.max_steps=4"]
    train("whole", callback(Held), base=base)
    assert Held.bits == pytest.approx(bits, abs=0.02)
    assert Held.encoders == {"codec"}  # for validation
    shutil.copytree("whole", "run", ignore=shutil.ignore_patterns("export", "step-000004"))
    train("run", base=base)
    assert series("run") == series("whole")
    assert exported_weights("run/export").equal(exported_weights("whole/export"))


def test_its_dense_export_is_what_trained_and_a_merged_nvfp4_one_is_refused(shared, capsys):
    result = train("run", "adapter=lora", "adapter.base=nvfp4", "optim.lr=0.02", base=shared)
    assert main(["evaluate", "run/export", "--out=scores.json"]) == 0
    scores = json.loads(Path("scores.json").read_text())
    assert scores["loss"] == pytest.approx(result.metrics["val/loss"], rel=1e-5)
    for source in ("run", "run/export"):
        assert main(["export", source, "packed", "--format=nvfp4", "--nearest"]) == 2
        assert "would erase" in capsys.readouterr().err
    assert main(["export", "run", "adapter", "--format=lora"]) == 0
