"""A LoRA beside a calibrated model: one made for its dense source, and one trained there."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
from diffusers import WanTransformer3DModel
from lightning.pytorch import Callback
from safetensors.torch import load_file, save_file

import videodit
from tests.lora.test_lora import TARGETS, inputs
from tests.support.fp4 import relative_error
from tests.support.pipelines import stock_pipeline
from tests.support.runs import SHORT, callback, series, train
from videodit import quant
from videodit.cli.main import main
from videodit.inference.prompts import Prompt
from videodit.lora.files import Change
from videodit.lora.folds import folded
from videodit.quant.calibration import effort
from videodit.quant.calibration.folds import Fold, folded_channels
from videodit.quant.low_rank import Factors
from videodit.quant.packed import swap_for_packed

FP32 = ["precision.compute_dtype=fp32"]
SIZE = ["data.frames=5", "data.height=32", "data.width=32"]
GUIDED = ["validation.steps=3", "validation.guidance=4", "validation.negative_prompt=blurry"]


def with_changes(model, changes):
    model = copy.deepcopy(model)
    for name, change in changes.items():
        update = 0 if change.down is None else change.up @ change.down
        model.get_parameter(name).add_(
            update + (0 if change.difference is None else change.difference)
        )
    return model(*inputs()).sample


def random_lora(model, size=0.1):
    layers = ((n, m) for n, m in model.named_modules() if n.endswith(tuple(TARGETS)))
    return {
        f"{name}.weight": Change(
            torch.randn(2, m.in_features), size * torch.randn(m.out_features, 2)
        )
        for name, m in layers
    }


@torch.no_grad()
def test_a_moved_lora_does_to_a_folded_model_what_it_does_to_the_dense_one(tiny_wan):
    dense = WanTransformer3DModel.from_pretrained(tiny_wan / "transformer")
    model, qkv = copy.deepcopy(dense), ("attn1.to_q", "attn1.to_k", "attn1.to_v")
    applied = [
        (Fold("mean", "scale_shift_table", 0, qkv), torch.randn(32)),
        (Fold("mean", "norm2.bias", 0, ("attn2.to_q",)), torch.randn(32)),
        (Fold("mean", "attn1.to_v.bias", 0, ("attn1.to_out.0",)), torch.randn(32)),
        (Fold("scale", "norm2", 0, ("attn2.to_q",)), torch.rand(32) + 0.5),
        (Fold("scale", "attn1.to_v", 0, ("attn1.to_out.0",)), torch.rand(32) + 0.5),
        (Fold("order", "ffn.net.0.proj", 0, ("ffn.net.2",)), torch.randperm(64)),
    ]
    for fold, amount in applied:
        fold.apply(model.blocks[0], amount)
    folds = {f"blocks.0.{name}": t for name, t in folded_channels(applied).items()}
    changes = random_lora(dense)
    for name, parameter in dense.blocks[0].named_parameters(prefix="blocks.0"):
        own = changes.get(name, Change())
        changes[name] = Change(own.down, own.up, 0.1 * torch.randn_like(parameter))

    wanted = with_changes(dense, changes)
    assert relative_error(with_changes(model, {}), with_changes(dense, {})) < 1e-5
    assert relative_error(with_changes(model, changes), wanted) > 0.02
    assert relative_error(with_changes(model, folded(changes, folds)), wanted) < 1e-5


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.ci)])
def test_a_packed_layer_adds_its_branches_unrounded_and_passes_gradients(compiles):
    model = torch.nn.Sequential(layer := torch.nn.Linear(32, 16))
    quant.prepare(model, kernel="reference")
    weight = layer.gemm.pack(layer.weight.detach())
    swap_for_packed(layer)
    layer.hold(vars(weight).values())
    layer.branch = Factors.fixed(torch.randn(2, 32), torch.randn(16, 2))
    layer.lora = Factors(*(torch.nn.Parameter(torch.randn(s)) for s in [(3, 32), (16, 3)]), 0.5)
    x = torch.randn(2, 5, 32, requires_grad=True)
    y = (torch.compile(model, backend="aot_eager", fullgraph=True) if compiles else model)(x)

    rounded = torch.stack([quant.quantize_nvfp4(each).dequantize() for each in x.detach()])
    update = layer.branch.up @ layer.branch.down + 0.5 * layer.lora.up @ layer.lora.down
    wanted = (x + (rounded - x).detach()) @ weight.dequantize().T + layer.bias + x @ update.T
    found, expected = (
        (each, *torch.autograd.grad(each.square().sum(), [x, *model.parameters()]))
        for each in (y, wanted)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


@pytest.fixture(scope="module")
def calibrated(tiny_wan, tmp_path_factory):
    out = tmp_path_factory.mktemp("calibrated") / "packed"
    flags = ["--effort=quick", "--samples=3", "--seeds=0", "--dtype=fp32", "--rank=2"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(effort.EFFORTS, "quick", effort.Effort(16, 4096, 4))
        assert main(["quantize", str(tiny_wan), str(out), *flags, *FP32, *SIZE, *GUIDED]) == 0
    return out


@pytest.fixture
def lora(tiny_wan):
    """A file in kohya's keys, as another trainer would write it."""
    changes = random_lora(WanTransformer3DModel.from_pretrained(tiny_wan / "transformer"))
    tensors = {}
    for name, change in changes.items():
        layer = name.removesuffix(".weight")
        tensors |= {f"{layer}.lora_down.weight": change.down, f"{layer}.lora_up.weight": change.up}
    save_file(tensors, "lora.safetensors")
    return "lora.safetensors"


@torch.no_grad()
def output(source, *lora):
    return videodit.load(source, FP32, lora=lora).denoiser.transformer(*inputs()).sample


def test_a_lora_of_the_dense_model_runs_on_the_calibrated_one(
    calibrated, lora, tiny_wan, monkeypatch
):
    wanted = output(tiny_wan, lora)
    error = relative_error(output(calibrated, lora), wanted)
    assert error < relative_error(output(tiny_wan), wanted) / 4
    monkeypatch.setattr("videodit.runs.saved.folded", lambda changes, folds: changes)
    assert error < relative_error(output(calibrated, lora), wanted) / 2


def test_a_strength_scales_the_lora_and_not_the_calibrations_branch(calibrated, lora):
    model = videodit.load(calibrated, lora=[lora])
    (without,) = model.sample_each([Prompt("an unseen prompt", strength=0.0)])
    alone = videodit.load(calibrated).sample("an unseen prompt")
    assert (without.pixels.float() - alone.pixels).abs().mean() < 0.01


def test_the_moved_lora_is_written_for_other_programs_and_is_not_moved_again(
    calibrated, lora, tiny_wan
):
    assert main(["export", str(calibrated), "moved", "--format=lora", f"--lora={lora}:0.5"]) == 0
    wanted = output(calibrated, {"path": lora, "scale": 0.5})
    for file in ("moved/adapter.safetensors", "moved/comfyui.safetensors"):
        torch.testing.assert_close(output(calibrated, file), wanted)
    with pytest.raises(videodit.UserError, match="on top of"):
        videodit.load(tiny_wan, lora=["moved"])
    with pytest.raises(videodit.UserError, match="twice"):
        videodit.load(calibrated, lora=["moved", lora])

    # Stock diffusers, on the calibrated weights with no rounding of inputs.
    assert main(["export", str(calibrated), "dense", "--dtype=fp32"]) == 0
    assert main(["export", str(calibrated), "both", "--dtype=fp32", f"--lora={lora}:0.5"]) == 0
    assert any("lora_B.bias" in key for key in load_file("moved/adapter.safetensors"))
    stock, both = stock_pipeline("dense"), stock_pipeline("both")
    stock.load_lora_weights("moved", weight_name="adapter.safetensors")
    found, wanted = (each.transformer(*inputs()).sample for each in (stock, both))
    assert relative_error(found, wanted) < 1e-4


def test_a_calibrated_model_without_its_folds_refuses_its_sources_lora(calibrated, lora):
    shutil.copytree(calibrated, "copy", ignore=shutil.ignore_patterns("*.folds"))
    with pytest.raises(videodit.UserError, match="give --lora to `videodit quantize`"):
        videodit.load("copy", lora=[lora])


TRAINING = [
    *SHORT, *FP32, "data=synthetic", "adapter=lora", "adapter.rank=4", "adapter.alpha=2",
    "optim.lr=0.02", "trainer.max_steps=4", "precision=nvfp4_qat",
]  # fmt: skip


class Keep(Callback):
    """Saves the trained model's output, and the names of the weights that it holds dense."""

    def on_train_end(self, trainer, module):
        model = module.student.transformer
        with torch.no_grad():
            torch.save((model(*inputs()).sample, list(dict(model.named_parameters()))), "kept.pt")


def codes(folder):
    (file,) = Path(folder, "transformer").glob("*.safetensors")
    return {k: t.view(-1).view(torch.uint8) for k, t in load_file(file).items() if ".weight" in k}


def test_a_lora_trains_beside_the_codes_and_is_served_and_exported_as_it_trained(
    calibrated, tiny_wan
):
    base = [*TRAINING, f"model.pretrained={tiny_wan}", f"init_from={calibrated}"]
    train("run", callback(Keep), "callbacks.export.formats=[nvfp4]", base=base)
    trained, dense_weights = torch.load("kept.pt")
    assert "blocks.0.attn1.to_q.weight" not in dense_weights
    assert relative_error(output(calibrated), trained) > 0.05
    for source in ("run", "run/adapters/step-000004"):
        assert relative_error(output(source), trained) < 1e-4, source

    before, after = codes(calibrated), codes("run/export-nvfp4")
    assert all(after[name].equal(before[name]) for name in before)
    wanted = videodit.load("run").saved.branch("transformer")
    for source in ("run/export", "run/export-nvfp4"):  # which hold it in bf16
        own = videodit.load(source).saved.branch("transformer")
        torch.testing.assert_close(own, wanted, rtol=2**-8, atol=0)
    beside = videodit.load(calibrated, FP32, lora=["run"]).denoiser.transformer
    name = "blocks.0.ffn.net.2"
    torch.testing.assert_close(beside.get_submodule(name).branch.up, wanted[f"{name}.lora.up"])

    prompt = Prompt("an unseen prompt", strength=0.0)
    (without,) = videodit.load("run").sample_each([prompt])
    train("still", "optim.lr=0", "trainer.max_steps=1", base=base)
    alone = videodit.load("still").sample(prompt.text)
    assert (without.pixels.float() - alone.pixels).abs().mean() < 0.1


@pytest.mark.ci
def test_it_resumes_without_its_start_and_a_new_run_goes_on_from_it(calibrated, tiny_wan):
    shutil.copytree(calibrated, "start")
    base = [*TRAINING, f"model.pretrained={tiny_wan}", "init_from=start", "optim.schedule=constant"]
    train("whole", "log.quantization_every=2", "validation.every=4", base=base)
    train("parts", "trainer.max_steps=2", base=base)
    shutil.rmtree("start")
    train("parts", base=base)
    assert series("parts") == series("whole")
    train("next", "init_from=whole", "optim.lr=0", "trainer.max_steps=1", base=base)
    torch.testing.assert_close(output("next"), output("whole"))


@pytest.mark.ci
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_train_it_as_one_does(calibrated, tiny_wan, strategy):
    base = [*TRAINING, f"model.pretrained={tiny_wan}", f"init_from={calibrated}"]
    base += ["data.global_batch_size=2", "trainer.max_steps=2", "optim.lr=1e-3"]
    train("one", "trainer.offload_weights=blocks", base=base)
    train("two", f"strategy={strategy}", "trainer.devices=2", base=base)
    assert series("two") == pytest.approx(series("one"), rel=1e-2)


@pytest.mark.ci
def test_on_a_dense_base_it_trains_dense_and_ends_calibrated(tiny_wan, monkeypatch, capsys):
    monkeypatch.setitem(effort.EFFORTS, "standard", effort.Effort(16, 4096, 4, samples=3))
    base = [*TRAINING, f"model.pretrained={tiny_wan}", "trainer.max_steps=2"]
    train("run", "callbacks.export.formats=null", base=base)
    assert "trains and validates dense" in capsys.readouterr().out
    train("dense", "precision=bf16", base=base)
    train("merged", "precision.start=0", base=base)
    assert series("run") == series("dense") != series("merged")
    assert videodit.load("run/export-nvfp4").saved.record.calibration


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("adapter.rounding=beside", "needs a calibrated model"),
        ("adapter.rounding=after precision.start=1", "precision.start is set"),
        ("adapter.rounding=merged precision=bf16", "is for precision=nvfp4_qat"),
        ("init_from={} adapter.targets=to_q adapter.also_train=to_k", "codes stay fixed"),
    ],
)
def test_what_does_not_fit_the_rounding_is_refused(calibrated, tiny_wan, settings, message):
    with pytest.raises(videodit.UserError, match=message):
        train(
            "run",
            f"model.pretrained={tiny_wan}",
            *settings.format(calibrated).split(),
            base=TRAINING,
        )
