"""A LoRA stays with the weights that it was trained on and with, and is applied once."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import videodit
from tests.support.runs import SHORT, exported_weights, listing, train
from videodit.cli.main import main
from videodit.lora.adapter import AdapterFile
from videodit.models.adapters import experts_of

LORA = ["adapter=lora", "adapter.rank=4", "adapter.alpha=2"]
STILL = ["optim.lr=0", "trainer.max_steps=1"]
LAST = "adapters/step-000002"


@pytest.fixture(scope="module")
def base(tiny_wan):
    settings = [*SHORT, "data=synthetic", "trainer.max_steps=2", "optim.lr=0.02"]
    return [*settings, f"model.pretrained={tiny_wan}", "precision.compute_dtype=fp32"]


@pytest.fixture(scope="module")
def first(base, tmp_path_factory):
    """A LoRA beside which a matrix, a bias and a table train whole."""
    whole = "adapter.also_train='^(proj_out|scale_shift_table)'"
    return train(tmp_path_factory.mktemp("first"), *LORA, whole, base=base).dir


def weights_with(model, *lora):
    """The weights of a model with `--lora`, in the order of `exported_weights`."""
    loaded = videodit.load(model, ["precision.compute_dtype=fp32"], lora=lora)
    parameters = dict(loaded.denoiser.transformer.named_parameters())
    return torch.cat([parameters[name].flatten() for name in sorted(parameters)])


def test_each_file_brings_the_weights_that_trained_beside_its_lora(first, tiny_wan):
    assert main(["export", str(first / "export"), "lone.safetensors", "--format=lora"]) == 0
    assert {"diffusion_model.head.head.diff", "diffusion_model.head.head.diff_b"} < set(
        load_file("lone.safetensors")
    )
    expected = exported_weights(first / "export")
    for lora in (first, first / "export", "lone.safetensors"):
        torch.testing.assert_close(weights_with(tiny_wan, lora), expected)


@pytest.mark.parametrize("source", ["", "export", LAST])
def test_going_on_from_a_lora_keeps_it_in_one_file_for_the_stock_model(
    source, first, base, tiny_wan
):
    wider = ["adapter.rank=6", "adapter.also_train='^(proj_out|scale_shift_table)'"]
    train("next", *LORA, *wider, f"init_from={first / source}", *STILL, base=base)
    assert "base" not in listing("next")
    expected = exported_weights(first / "export")
    torch.testing.assert_close(exported_weights("next/export"), expected)
    torch.testing.assert_close(weights_with(tiny_wan, "next"), expected)


def test_a_lora_that_cannot_hold_the_first_is_refused_with_the_setting_to_change(first, base):
    going_on = [*LORA, f"init_from={first}"]
    with pytest.raises(videodit.UserError, match=r"widen adapter\.also_train"):
        train("next", *going_on, base=base)
    with pytest.raises(videodit.UserError, match=r"use adapter\.rank=4"):
        train("next", *going_on, "adapter.also_train=.", "adapter.rank=2", base=base)
    assert not Path("next/checkpoints").exists()


def test_no_lora_is_applied_twice(first, base, tiny_wan):
    file = shutil.copy(first / LAST / "comfyui.safetensors", "renamed.safetensors")
    train("tuned", f"init_from={first}", *STILL, base=base)
    assert main(["export", "tuned", "shared"]) == 0
    save_file(load_file(file), "bare.safetensors")
    for model, *lora in [
        (first, file),
        (first, "bare.safetensors"),
        ("shared", file),
        (tiny_wan, file, first),
    ]:
        with pytest.raises(videodit.UserError, match="twice"):
            videodit.load(model, lora=lora)
    for start in (f"init_from={first}", "model.pretrained=shared", "model.transformer=tuned"):
        with pytest.raises(videodit.UserError, match="twice"):
            train("next", start, f"adapter.merge={file}", base=base)
    halves = [{"path": str(each), "scale": 0.5} for each in (file, first)]
    torch.testing.assert_close(weights_with(tiny_wan, *halves), exported_weights(first / "export"))


def test_another_trainers_file_is_known_by_its_values(base):
    down, up = torch.randn(2, 32), torch.randn(32, 2)
    layers = {"theirs": "diffusion_model.blocks.0.self_attn.q", "converted": "blocks.0.attn1.to_q"}
    for name, layer in layers.items():
        factors = {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up * len(name)}
        save_file(factors, f"{name}.safetensors")
    train("run", "adapter.merge=theirs.safetensors", *STILL, base=base)
    Path("theirs.safetensors").unlink()
    with pytest.raises(videodit.UserError, match="twice"):
        videodit.load("run/export", lora="converted.safetensors")


def test_a_lora_on_a_fine_tune_needs_that_beneath_it(base, tiny_wan, capsys):
    train("tuned", base=base)
    train("run", *LORA, "init_from=tuned", base=base)
    train("next", *LORA, "init_from=run", *STILL, base=base)
    expected = exported_weights("run/export")
    torch.testing.assert_close(weights_with("tuned", "next"), expected)
    with pytest.raises(videodit.UserError, match="on top of a fine-tuned model"):
        videodit.load(tiny_wan, lora="next")
    videodit.load(tiny_wan, lora=[{"path": "next", "any_base": True}])

    assert main(["export", "next", "lora", "--format=lora"]) == 0
    assert "needs that beneath it" in Path("lora/README.md").read_text()
    moved = shutil.copytree(f"run/{LAST}", "step-000002")
    assert main(["export", moved, "wrong"]) == 2
    assert "only its run has" in capsys.readouterr().err
    assert json.loads(Path(moved, "videodit.json").read_text())["base"] is None


@pytest.mark.ci
def test_the_second_experts_lora_needs_the_firsts_beside_it(base, tiny):
    model = tiny("t2v-a14b")
    settings = [*base, *LORA, f"model.pretrained={model}"]
    train("high", "model.train_experts=high_noise", base=settings)
    train("low", "model.train_experts=low_noise", "init_from=high", base=settings)
    with pytest.raises(videodit.UserError, match="another adapter"):
        videodit.load(model, lora="low")
    torch.testing.assert_close(weights_with(model, "high", "low"), weights_with("low"))


@pytest.mark.ci
def test_a_calibrated_model_holds_its_lora_and_is_a_base_of_its_own(first, base, tiny_wan):
    quick = ["--effort=quick", "--samples=2", "--seeds=0", *SHORT[:3], "validation.steps=2"]
    assert main(["quantize", str(tiny_wan), "packed", f"--lora={first}", *quick]) == 0
    assert main(["export", "packed", "dense"]) == 0
    with pytest.raises(videodit.UserError, match="twice"):
        train("next", "model.pretrained=dense", f"adapter.merge={first / LAST}", base=base)
    train("on-top", *LORA, "init_from=packed", "precision=nvfp4_qat", base=base)
    with pytest.raises(videodit.UserError, match="on top of"):
        videodit.load(tiny_wan, lora=[first, "on-top"])


def test_a_lora_on_random_weights_is_refused_on_any_other_model():
    train("run", *LORA, "trainer.max_steps=1")
    train("other", "trainer.max_steps=1")
    with pytest.raises(videodit.UserError, match="lacks the other weights"):
        videodit.load("other", lora="run")


def test_a_small_lora_on_a_packed_model_is_not_rounded_away(base, tiny_wan):
    sizes = [word for word in base if word.startswith("data")]
    packing = ["--format=nvfp4", "--nearest", "--calibration-passes=1", *sizes]
    assert main(["export", str(tiny_wan), "packed", *packing]) == 0
    layer, down, up = "blocks.0.ffn.net.2", 0.01 * torch.randn(2, 64), 0.01 * torch.randn(32, 2)
    save_file({f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}, "small")
    x = torch.randn(1, 8, 64)
    without, adapted = (
        videodit.load(
            "packed", ["precision.compute_dtype=fp32"], lora=lora
        ).denoiser.transformer.get_submodule(layer)(x)
        for lora in ([], [{"path": "small", "scale": 0.5}])
    )
    torch.testing.assert_close(adapted - without, 0.5 * x @ (up @ down).T, atol=1e-6, rtol=1e-3)


def test_a_file_that_is_not_finite_is_named(tiny_wan):
    layer, nan = "blocks.0.attn1.to_q", torch.full((32, 2), torch.nan)
    save_file({f"{layer}.lora_A.weight": torch.ones(2, 32), f"{layer}.lora_B.weight": nan}, "bad")
    with pytest.raises(videodit.UserError, match="bad has values that are not finite"):
        videodit.load(tiny_wan, lora="bad")


def test_an_expert_is_read_from_whole_words_of_a_files_name(tiny):
    family = videodit.load(tiny("t2v-a14b")).config.model
    names = ["slowHighNoise", "slow_motion-high-noise", "mylownoise", "slow_noise_high_noise"]
    for name in [*names, "slow_noise_high"]:
        save_file({"blocks.0.attn1.to_q.diff": torch.zeros(1)}, name)
    found = [next(iter(experts_of(AdapterFile(path=name), family))) for name in names]
    assert found == ["transformer", "transformer", "transformer_2", "transformer"]
    with pytest.raises(videodit.UserError, match="does not say which expert"):
        experts_of(AdapterFile(path="slow_noise_high"), family)
