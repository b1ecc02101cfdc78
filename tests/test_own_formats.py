"""A user's own quantizer or number format, from training to a packed file."""

import shutil
from pathlib import Path

import diffusers
import pytest
import torch
from lightning.pytorch import Callback
from safetensors.torch import load_file

import videodit
from tests.support.fp4 import relative_error
from tests.support.layouts import layouts
from tests.support.quantizers import own
from tests.support.runs import QAT, SMALL, series, train
from videodit import UserError
from videodit.cli.main import main

QUERY = "blocks.0.attn1.to_q"
DENSE = "transformer/diffusion_pytorch_model.safetensors"
BRIEF = [*SMALL, "trainer.max_steps=3", "optim.lr=0.02", "precision.compute_dtype=fp32"]
CODES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Kept(Callback):
    """Keeps the transformer as it trained, and its first parameters."""

    def on_train_start(self, trainer, module):
        self.model = module.student.transformer
        self.first = {name: p.detach().clone() for name, p in self.model.named_parameters()}


def trained(*overrides, config_dir=None):
    config = videodit.compose([*BRIEF, "run.dir=run", *overrides], config_dir=config_dir)
    videodit.train(config, callbacks=[kept := Kept()])
    return kept


def learned(run):
    state = load_file(Path(run, "export/transformer.recipe.safetensors"))
    return {name: tensor for name, tensor in state.items() if ".quantizer." in name}


def product_with_identity(model, name):
    layer = model.get_submodule(name)
    with torch.no_grad():
        return (layer(torch.eye(layer.in_features)[None])[0] - layer.bias).T


def served(source, *overrides):
    return videodit.load(source, overrides).denoiser.transformer


def assert_same_layer(found, expected, name=QUERY):
    x = torch.randn(2, 9, expected.get_submodule(name).in_features)
    with torch.no_grad():
        torch.testing.assert_close(found.get_submodule(name)(x), expected.get_submodule(name)(x))


def decoded(tensors, layer):
    """A layer in ModelOpt's layout, by the format's definition."""
    codes = tensors[f"{layer}.weight"].long()
    values = CODES[torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)]
    scales = tensors[f"{layer}.weight_scale"].float().repeat_interleave(16, dim=1)
    return values * scales * tensors[f"{layer}.weight_scale_2"]


def test_the_guides_quantizer_trains_its_limits_and_is_packed_as_it_ran(mine, capsys):
    kept = trained("precision=my_fp4", "precision.start=1", config_dir=mine)
    name, weight = f"{QUERY}.quantizer.log_limit", kept.first[f"{QUERY}.weight"].bfloat16().float()
    torch.testing.assert_close(kept.first[name].exp(), 0.9 * weight.abs().amax(1, keepdim=True))
    assert (learned("run")[name] - kept.first[name]).abs().min() > 1e-3

    stock, found = diffusers.WanTransformer3DModel.from_pretrained(
        "run/export/transformer", output_loading_info=True
    )
    assert not found["unexpected_keys"] and not found["missing_keys"]
    for source in ("run/checkpoints/step-000003", "run/export"):
        assert_same_layer(served(source), kept.model)

    used = {name: product_with_identity(kept.model, name) for name in (QUERY, "blocks.1.ffn.net.2")}
    nearest = videodit.quant.quantize_nvfp4(stock.get_parameter(f"{QUERY}.weight")).dequantize()
    assert relative_error(used[QUERY], nearest) > 0.03
    capsys.readouterr()
    for form, file in [("nvfp4", "transformer/model.safetensors"), ("modelopt", DENSE)]:
        assert main(["export", "run", form, f"--format={form}"]) == 0
        for name, values in used.items():
            torch.testing.assert_close(decoded(load_file(Path(form, file)), name), values)
    assert main(["export", "run", "one.safetensors", "--format=comfyui"]) == 0
    assert_same_layer(served("one.safetensors"), kept.model)
    assert "warning" not in "".join(capsys.readouterr())
    assert videodit.load("nvfp4").sample("A balloon").pixels.any()


def test_the_guides_int4_ends_in_a_packed_file_that_samples(mine, capsys):
    settings = ["precision=int4", "precision.start=0", "callbacks.export.formats=null"]
    kept = trained(*settings, config_dir=mine)
    stored = load_file("run/export-packed/transformer/model.safetensors")
    assert stored[f"{QUERY}.weight.codes"].shape == (32, 16) and f"{QUERY}.weight" not in stored
    assert_same_layer(served("run/export-packed"), kept.model)
    vouched = "precision._target_=my_format.Int4"
    assert main(["sample", "run/export-packed", vouched, "--prompt=A balloon", "--out=a.mp4"]) == 0
    assert main(["export", "run", "out", "--format=comfyui"]) == 2
    assert "use --format packed" in capsys.readouterr().err


def test_a_format_with_groups_and_a_learned_clip_is_packed_as_it_ran(mine, capsys):
    target = "precision._target_=tests.support.quantizers.Int4InGroups"
    settings = ["precision=int4", target, "precision.start=0", "callbacks.export.formats=null"]
    kept = trained(*settings, config_dir=mine)
    clip = learned("run")[f"{QUERY}.quantizer.clip"]
    assert clip != kept.first[f"{QUERY}.quantizer.clip"]
    stored = load_file("run/export-packed/transformer/model.safetensors")
    assert stored[f"{QUERY}.weight.scales"].shape == (32, 4, 1)
    torch.testing.assert_close(7 * stored[f"{QUERY}.weight.scales"].max(), clip[0])
    assert_same_layer(served("run/export-packed"), kept.model)
    assert main(["export", "run/export-packed", "out", "--format=nvfp4"]) == 2
    assert "use its run" in capsys.readouterr().err


def test_parameters_resume_exactly_and_their_ema_is_served():
    settings = [*BRIEF, *QAT, *own("Smoothed"), "ema.decay=0.9", "checkpoint.every=1"]
    kept = trained(*settings, "checkpoint.keep=3")
    shutil.copytree("run", "again")
    for folder in ("export", "checkpoints/step-000003", "checkpoints/step-000002"):
        shutil.rmtree(f"again/{folder}")
    train("again", "checkpoint.keep=3", base=settings)
    averaged, name = learned("run"), f"{QUERY}.quantizer.rows"
    torch.testing.assert_close(learned("again"), averaged, rtol=0, atol=0)
    assert not averaged[name].equal(kept.model.get_parameter(name))
    assert served("run/checkpoints/step-000003").get_parameter(name).equal(averaged[name])

    # A new run takes the weights, and not their EMA.
    for start, expected in [
        ("run", kept.model.get_parameter(name)),
        ("run/export", averaged[name]),
    ]:
        again = ["trainer.max_steps=1", f"init_from={start}", f"run.dir=from-{Path(start).name}"]
        assert trained(*settings, *again).first[name].equal(expected)
    assert name not in trained("init_from=run", "trainer.max_steps=1", "run.dir=dense").first
    assert videodit.load("run", ["precision=bf16"]).sample("A balloon").pixels.any()


def test_parameters_train_beside_a_lora_on_pretrained_weights(tiny):
    settings = [s for s in BRIEF if not s.startswith("model.")]
    settings += [f"model.pretrained={tiny('t2v')}", "adapter=lora", *QAT, *own("Smoothed")]
    videodit.train(videodit.compose([*settings, "run.dir=run"]), callbacks=[kept := Kept()])
    name, weight = f"{QUERY}.quantizer.rows", kept.first[f"{QUERY}.weight"].bfloat16().float()
    torch.testing.assert_close(kept.first[name], weight.std(dim=1, keepdim=True))
    assert not learned("run")[name].equal(kept.first[name])
    for source in ("run/checkpoints/step-000003", "run/adapters/step-000003", "run/export"):
        assert_same_layer(served(source), kept.model)


@pytest.mark.parametrize(
    "layout", layouts(quick="fsdp", ci="ddp ulysses tensor zero2 zero3", long="hsdp shard-tensor")
)
def test_parameters_train_on_several_ranks_as_in_one_process(shared, layout):
    settings = [*QAT, *own("Smoothed"), "precision.start=1", "precision.include=blocks|proj_out"]
    settings += ["trainer.max_steps=2", "validation.every=0", "optim.lr=1e-3"]
    kept = Kept()
    videodit.train(videodit.compose([*shared, *settings, "run.dir=one"]), callbacks=[kept])
    train("run", *settings, *layout, base=shared)
    for key in ("train/loss", "train/grad_norm"):
        assert series("run", key) == pytest.approx(series("one", key), rel=1e-4)
    found, expected = learned("run"), learned("one")
    for kind in ("rows", "columns", "blocks", "gain"):
        names = [name for name in expected if name.endswith(kind)]
        moves = [
            torch.cat([(s[n] - kept.first[n]).flatten() for n in names]) for s in (found, expected)
        ]
        assert relative_error(*moves) < 0.01, kind


def test_rescaled_inputs_are_packed_for_videodit_alone(capsys):
    kept = trained(*QAT, *own("Smoothed"), "precision.activation_scale=unit")
    for form in ("modelopt", "comfyui"):
        assert main(["export", "run", "out", f"--format={form}"]) == 2
        assert "Smoothed rescales the input of blocks.0" in capsys.readouterr().err
    assert main(["export", "run", "out", "--format=nvfp4"]) == 0
    assert "only videodit computes what was trained" in Path("out/README.md").read_text()
    assert_same_layer(served("out"), kept.model)
    # The first would transform the weights twice, and the second would not transform the inputs.
    assert main(["export", "out", "dense"]) == 2
    assert "stays packed in that precision" in capsys.readouterr().err
    with pytest.raises(UserError, match="stays packed in that precision"):
        videodit.load("out", ["precision=int8"])


def test_an_export_says_that_engines_round_activations_in_their_own_way(capsys):
    kept = trained(*QAT, *own("Clipped"), "log.quantization_every=1")
    assert main(["export", "run", "one.safetensors", "--format=comfyui"]) == 0
    assert "only videodit rounds activations as Clipped does" in "".join(capsys.readouterr())
    assert_same_layer(served("one.safetensors"), kept.model)


def test_any_gemm_is_packed_with_its_state_once_it_has_a_pack():
    kept = trained(*QAT, *own("Packable"), "callbacks.export.formats=null")
    stored = load_file("run/export-nvfp4/transformer/model.safetensors")
    torch.testing.assert_close(decoded(stored, QUERY), product_with_identity(kept.model, QUERY))
    for source in ("run/export", "run/export-nvfp4"):
        assert_same_layer(served(source), kept.model)


@pytest.mark.parametrize(
    ("by", "fix"),
    [
        ("Unpackable", "give it a pack(weight) that returns the NVFP4Tensor"),
        ("Mispacked", "Mispacked.pack does not give the weight that its forward pass uses"),
    ],
)
def test_a_gemm_that_cannot_be_packed_is_refused_and_never_stored_dense(by, fix, capsys):
    trained(*QAT, *own(by), "trainer.max_steps=1")
    for form in ("nvfp4", "modelopt", "comfyui", "packed"):
        assert main(["export", "run", "out", f"--format={form}"]) == 2
        assert fix in capsys.readouterr().err
        assert not Path("out").exists()


def test_a_recipe_with_its_own_pack_trains_and_is_told_what_an_export_needs(mine, capsys):
    target = "precision._target_=tests.support.quantizers.PacksOnTheRecipe"
    trained("precision=int4", target, "callbacks.export.formats=null", config_dir=mine)
    assert main(["export", "run", "out", "--format=packed"]) == 2
    assert "storage = Storage(" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "fix"),
    [
        ([*own("Unpackable"), "log.quantization_every=1"], r"needs Unpackable\.roundings"),
        (own("Shapeless"), r"use a scalar, \[outputs, 1\]"),
        (["precision._target_=tests.support.quantizers.AddsItsOwn"], "initial_parameters"),
    ],
)
def test_a_mistake_in_a_quantizer_is_refused_before_the_first_step(overrides, fix):
    with pytest.raises(UserError, match=fix):
        train("run", *QAT, *overrides)
    assert not Path("run/checkpoints").exists()
