"""Runs with `model.sparsity`, and what becomes of their models."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from safetensors.torch import load_file, save_file

import videodit
from tests.support.layouts import assert_same_training, layouts
from tests.support.runs import QAT, SMALL, callback, series, train
from tests.support.tiers import tiers
from videodit import UserError
from videodit.cli.main import main
from videodit.core.shapes import ClipShape
from videodit.distill import Stages
from videodit.models.blocks import wrap
from videodit.models.sparse import kernels
from videodit.models.sparse.vsa import tiler_of
from videodit.quant.calibration import effort

SIZE = ["data.frames=1", "data.height=80", "data.width=144", "precision.compute_dtype=fp32"]
"""5x9 tokens, in six tiles of four sizes."""
DENSE = [*SMALL, *SIZE]
SPARSE = [*DENSE, "model.sparsity=0.6"]
AT_ONCE = [*SPARSE, "model.sparsity_ramp=0"]
GATE = "blocks.1.to_gate_compress.weight"
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return train(tmp_path_factory.mktemp("dense"), "optim.lr=0.02", base=DENSE).dir


@pytest.fixture(scope="module")
def sparse(dense, tmp_path_factory):
    own = [f"init_from={dense}", "optim.lr=0.02", "model.sparsity_ramp=4", "validation.every=6"]
    return train(tmp_path_factory.mktemp("sparse"), *own, base=SPARSE).dir


def pixels(source, *overrides, **options):
    model = videodit.load(source, overrides, **options)
    return model.sample("unseen", guidance=3, negative_prompt="blur").pixels


def test_it_starts_as_the_dense_model_and_rises_to_its_target(dense, sparse):
    assert list(series(sparse, "train/sparsity").values()) == pytest.approx(
        [0.15, 0.3, 0.45, 0.6, 0.6, 0.6]
    )
    train("twin", f"init_from={dense}", "optim.lr=0.02", base=DENSE)
    assert series(sparse)[1] == pytest.approx(series("twin")[1], rel=1e-6)  # six tiles of six
    assert series(sparse)[4] != pytest.approx(series("twin")[4], rel=1e-4)


def test_its_export_has_fastwans_gates_and_says_what_it_needs(sparse):
    weights = load_file(sparse / "export" / WEIGHTS)
    assert weights[GATE].shape == (32, 32) and weights[GATE].any()
    assert weights[GATE.replace("weight", "bias")].shape == (32,)
    card = (sparse / "export/README.md").read_text()
    assert "needs sparse attention" in card and "0.6 as\n`VSA_sparsity`" in card
    assert "DiffusionPipeline" not in card
    assert pixels(sparse / "export").equal(pixels(sparse))
    assert not pixels(sparse / "export", "model.sparsity=0").equal(pixels(sparse))


def test_a_dense_model_can_be_sampled_sparse(dense):
    assert pixels(dense, "model.sparsity=0.1").equal(pixels(dense))
    assert not pixels(dense, "model.sparsity=0.6").equal(pixels(dense))


def test_gated_weights_need_a_sparsity(sparse):
    with pytest.raises(UserError, match=r"add model\.sparsity"):
        train("run", f"init_from={sparse}", base=DENSE)


def test_a_checkpoint_in_fastwans_form_loads_with_its_gates(tiny_wan, tmp_path):
    shards = tiny_wan.glob("transformer/*.safetensors")
    weights = {name: tensor for file in shards for name, tensor in load_file(file).items()}
    width = len(weights["blocks.0.attn1.to_q.bias"])
    for block in {name.split(".")[1] for name in weights if name.startswith("blocks.")}:
        weights[f"blocks.{block}.to_gate_compress.weight"] = torch.randn(width, width)
        weights[f"blocks.{block}.to_gate_compress.bias"] = torch.randn(width)
    save_file(weights, file := tmp_path / "fastwan.safetensors")
    settings = [f"model.transformer={file}", *SIZE, "validation.steps=2"]
    model = videodit.load(tiny_wan, [*settings, "model.sparsity=0.8"])
    assert model.denoiser.transformer.get_parameter(GATE).equal(weights[GATE])
    assert model.sample("a fox").pixels.shape == (1, 80, 144, 3)
    with pytest.raises(UserError, match=r"add model\.sparsity"):
        pixels(tiny_wan, *settings)


@pytest.mark.parametrize(
    "mode", tiers(quick=["attention"], ci=["full"], long=["matmul", "offload"])
)
def test_checkpointing_gives_the_same_bits_and_keeps_what_it_names(dense, mode, monkeypatch):
    train("plain", f"init_from={dense}", base=AT_ONCE)
    seen, groups = [], kernels._groups
    monkeypatch.setattr(kernels, "_groups", lambda q: seen.append(1) or groups(q))
    train("run", f"init_from={dense}", f"trainer.activation_checkpointing={mode}", base=AT_ONCE)
    assert series("run") == series("plain")
    assert len(seen) == 6 * 2 * (2 if mode == "attention" else 3)  # steps, blocks and passes


@pytest.mark.ci
@pytest.mark.parametrize(
    ("mode", "backend"),
    [
        ("none", "aot_eager"),
        ("attention", "aot_eager"),
        pytest.param("attention", "inductor", marks=pytest.mark.long),
    ],
)
def test_a_compiled_run_has_the_same_losses(dense, mode, backend, monkeypatch):
    monkeypatch.setattr(wrap, "BACKEND", backend)
    own = [f"init_from={dense}", f"trainer.activation_checkpointing={mode}"]
    train("eager", *own, base=AT_ONCE)
    train("run", *own, "trainer.compile=true", base=AT_ONCE)
    assert series("run") == pytest.approx(series("eager"), rel=1e-4)


@pytest.mark.parametrize("layout", layouts(ci="ulysses tensor", long="ddp fsdp zero3"))
def test_ranks_equal_one_process(shared, layout):
    base = [*shared, "model.sparsity=0.5", "model.sparsity_ramp=3"]
    train("one", base=base)
    train("run", *layout, base=base)
    assert_same_training("run", "one", 1e-4)


def test_qat_packs_the_gate_and_serves_what_it_trained(dense):
    own = [f"init_from={dense}", "callbacks.export.formats=[comfyui]", "optim.lr=0.02"]
    train("run", *QAT, *own, base=AT_ONCE)
    packed = load_file("run/export-comfyui/model.safetensors")
    assert packed[GATE].dtype == torch.uint8 and packed[GATE].any()
    assert pixels("run/export-comfyui").equal(pixels("run"))


@pytest.mark.ci
def test_a_dense_lora_goes_on_sparse_and_learns_the_gate(dense):
    train("first", "adapter=lora", f"init_from={dense}", base=DENSE)
    train("run", "adapter=lora", "init_from=first", "optim.lr=0.02", base=AT_ONCE)
    assert load_file(Path("run/export", WEIGHTS))[GATE].any()
    assert pixels("run/adapters/step-000006").equal(pixels("run/export"))


class Sparsities(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        Sparsities.found = {
            name: tiler_of(own.transformer).sparsity for name, own in module.denoisers.items()
        }


@pytest.mark.parametrize(
    "method", tiers(quick=["method=dmd2 method.student_every=1"], ci=["method.teacher_weight=1"])
)
def test_only_the_student_is_sparse(dense, method):
    own = [*method.split(), f"init_from={dense}", f"roles.teacher.init_from={dense}"]
    train("run", *own, "trainer.max_steps=2", callback(Sparsities), base=SPARSE)
    assert Sparsities.found.pop("student") == series("run", "train/sparsity")[1] == 0.6
    assert set(Sparsities.found.values()) == {0}
    assert series("run")[1] > 0 or "dmd2" in method


@pytest.mark.ci
def test_quantize_keeps_it_sparse_and_beats_rounding(sparse, monkeypatch):
    monkeypatch.setitem(effort.EFFORTS, "quick", effort.Effort(16, 4096, 8))
    model = videodit.load(sparse, ["validation.guidance=3"])
    result = model.quantize("out", effort="quick", samples=4, seeds=0)
    errors = result.errors["transformer"]
    assert errors["calibrated"] < errors["rounded"]
    assert tiler_of(videodit.load("out").denoiser.transformer).sparsity == 0.6


@pytest.mark.parametrize(
    ("overrides", "fix"),
    [
        ("strategy=fsdp trainer.devices=2 strategy.ring=2", "strategy.ulysses"),
        ("precision=attn_qat", "precision=nvfp4_qat"),
        ("model.sparsity_ramp=7", "lower it"),
        ("model.sparsity=0 model.sparsity_ramp=2", "no effect"),
        ("model.sparsity=0 trainer.sparse_attention=flex", "no effect"),
        ("model.sparsity=1", "model.sparsity"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(overrides, fix):
    with pytest.raises(UserError, match=fix):
        videodit.compose([*SPARSE, *overrides.split()])


def test_a_kernel_that_cannot_run_is_refused():
    with pytest.raises(UserError, match=r"sparse_attention=fastvideo cannot run here .*: use auto"):
        train("run", "trainer.sparse_attention=fastvideo", base=SPARSE)


def test_sparsity_cuts_the_flops_of_self_attention_to_its_padded_tiles():
    dense, sparse = (
        videodit.compose(["model.variant=t2v-1.3b", *own]).model
        for own in ([], ["model.sparsity=0.9"])
    )
    shape, text = ClipShape(81, 480, 832, 16), 4 * 30 * 1536 * 32760 * 512
    share = (sparse.attention_flops(shape) - text) / (dense.attention_flops(shape) - text)
    assert share == pytest.approx(624 * 63 * 64**2 / 32760**2)


@pytest.mark.ci
def test_it_can_be_planned(capsys):
    assert main(["plan", *SIZE, "model.sparsity=0.6", "--gpu=H100"]) == 0
    assert "It fits" in capsys.readouterr().out


def test_a_distillation_has_a_dense_teacher():
    stages = Stages.plan("nano", ["model.sparsity=0.8"]).configs
    assert [config.model.sparsity for config in stages.values()] == [0, 0.8, 0.8]
    student = Stages.plan("wan_1_3b_sparse_fp4", ["data=synthetic"]).configs["dmd2"]
    assert student.sparsity_at(1) == 0.8 and student.role("teacher").model.sparsity == 0
