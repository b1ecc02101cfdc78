"""The files of a calibrated model's low-rank branch and of its folds."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import diffusers
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import videodit
from tests.support.runs import QAT, SHORT, train
from videodit.cli.main import main
from videodit.core.errors import UserError
from videodit.export import formats
from videodit.files.store import Store
from videodit.quant.calibration import effort
from videodit.runs.saved import SavedModel

PACKED = "transformer/model-needs-branch-lora.safetensors"
BRANCH = "model-branch-lora-keep-unmerged.safetensors"
NEEDS = "videodit_needs_branch"
QUICK = ["--effort=quick", "--samples=2", "--seeds=0", "--dtype=fp32", "--rank=2"]
TINY = ["data.height=64", "data.width=64", "validation.steps=4", "validation.guidance=3"]
TINY += ["validation.negative_prompt=blurred", "precision.compute_dtype=fp32"]
KINDS = ["t2v", *(pytest.param(kind, marks=pytest.mark.ci) for kind in ("t2v-a14b", "2.0"))]


@pytest.fixture(scope="module")
def branched(tiny, tiny_ltx2, tmp_path_factory):
    """From a kind of model to its `nvfp4` export with a branch."""
    found = {}

    def quantized(kind="t2v"):
        if kind not in found:
            source, frames = (tiny_ltx2(kind), 9) if kind[0] == "2" else (tiny(kind), 5)
            out = tmp_path_factory.mktemp("branched") / "packed"
            words = [*QUICK, *TINY, f"data.frames={frames}"]
            assert main(["quantize", str(source), str(out), *words]) == 0
            found[kind] = out
        return found[kind]

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(effort.EFFORTS, "quick", effort.Effort(4, 2048, 0))
        yield quantized


def export(source, out, *words):
    assert main(["export", str(source), str(out), *words]) == 0
    return Path(out)


def metadata(file):
    with safe_open(file, "pt") as opened:
        return opened.metadata()


def assert_same(one, other):
    one, other = SavedModel.open(str(one)), SavedModel.open(str(other))
    for expert in one.config.model.experts():
        for read in (SavedModel.branch, SavedModel.folds):
            assert read(one, expert)
            torch.testing.assert_close(read(one, expert), read(other, expert), rtol=0, atol=0)
        weights = [
            {name: read() for name, read in each.merged_weights((), expert).items()}
            for each in (one, other)
        ]
        torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_the_cards_code_gives_our_layers_in_stock_diffusers_and_peft(branched, kind):
    """On a CPU diffusers leaves the activations dense, so ours are here too."""
    with torch.enable_grad():
        folder = branched(kind)
    model, pipeline = videodit.load(folder), SimpleNamespace()
    card = (folder / "README.md").read_text().replace("THIS_FOLDER", str(folder))
    card = card.replace("BFLQuantizationConfig()", "BFLQuantizationConfig(compute_dtype=FP32)")
    loading, adding = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
    for expert in (experts := model.config.model.experts()):
        scope = {"FP32": torch.float32}
        exec(loading.replace("/transformer", f"/{expert}"), scope)
        setattr(pipeline, expert, scope["model"])
    exec(adding, {"pipeline": pipeline})

    for expert in experts:
        ours, stock = model.denoiser.get_submodule(expert), getattr(pipeline, expert)
        layers = [name for name, layer in stock.named_modules() if hasattr(layer, "lora_A")]
        assert sorted(layers) == sorted(model.saved.record.quantized_layers[expert])
        for name in layers:
            x = torch.randn(2, 8, ours.get_submodule(name).in_features).bfloat16().float()
            with model.denoiser.dense_activations():
                wanted = ours.get_submodule(name)(x)
            theirs = stock.get_submodule(name)
            assert (theirs(x) - wanted).norm() < 1e-4 * wanted.norm()
            assert (theirs.base_layer(x) - wanted).norm() > 1e-2 * wanted.norm()


@torch.no_grad()
def test_a_dense_export_is_the_packed_model_with_its_branch_in_stock_diffusers(branched):
    with torch.enable_grad():
        folder = branched()
    out = export(folder, "dense", "--transformer-only", "--dtype=fp32")
    kind = diffusers.WanTransformer3DModel
    dense = kind.from_pretrained(out / "transformer")
    halves = kind.from_single_file(
        str(folder / PACKED),
        config=str(folder / "transformer"),
        quantization_config=diffusers.BFLQuantizationConfig(compute_dtype=torch.float32),
    )
    halves.load_lora_adapter(folder, weight_name=BRANCH)
    config = dense.config
    inputs = torch.randn(1, config.in_channels, 2, 4, 4), torch.tensor([500.0])
    inputs += (torch.randn(1, 5, config.text_dim),)
    torch.testing.assert_close(dense(*inputs)[0], halves(*inputs)[0], rtol=0, atol=1e-4)
    saved = SavedModel.open(str(out))
    assert not list(out.glob("*branch*")) and not saved.has_branch and not saved.lacks_folds
    assert not saved.config.precision.quantizes
    assert main(["export", str(out), "again", "--format=nvfp4"]) == 2


@pytest.mark.parametrize("kind", KINDS)
def test_every_packed_format_carries_the_branch_under_its_readers_names(branched, kind, capsys):
    folder, labels = branched(kind), ["_high_noise", "_low_noise"] if "a14b" in kind else [""]
    model = videodit.load(folder)
    capsys.readouterr()
    lone = model.export("comfy/mine.safetensors", "comfyui", dtype="fp32")
    printed = " ".join(capsys.readouterr().out.split())
    assert "LoraLoaderBypassModelOnly" in printed and "ltx_pipelines" not in printed
    assert lone.name == f"mine-needs-branch-lora{labels[0]}.safetensors"
    for label in labels:
        packed = f"mine-needs-branch-lora{label}.safetensors"
        branch = f"mine-branch-lora-use-bypass-loader{label}.safetensors"
        assert branch in metadata(f"comfy/{packed}")[NEEDS]
        assert packed in metadata(f"comfy/{branch}")["videodit_branch"]
        # ComfyUI looks for each weight of its model as diffusion_model.NAME.lora_A.weight.
        scales = [key for key in load_file(f"comfy/{packed}") if key.endswith(".weight_scale_2")]
        layers = [key.rpartition(".")[0].removeprefix("model.diffusion_model.") for key in scales]
        assert {key: t.dtype for key, t in load_file(f"comfy/{branch}").items()} == {
            f"diffusion_model.{name}.lora_{f}.weight": torch.bfloat16
            for name in layers
            for f in "AB"
        }
    assert_same(folder, lone)

    served = export(lone, "served", "--format=vllm-omni", "--transformer-only", "--dtype=fp32")
    assert_same(folder, served)
    card, copy = (served / "README.md").read_text(), served / "branch-lora-for-vllm-omni"
    assert "trtllm-serve" not in card and "as a pair" in card and copy.name in card
    assert all((served / name).exists() for name in re.findall(r"THIS_FOLDER/([\w.-]+)", card))
    theirs = "blocks.0.ffn.net_2" if kind[0] == "t" else "transformer_blocks.0.ff.net.2"
    own = load_file(served / BRANCH.replace(".safe", f"{labels[-1]}.safe"))
    last = "transformer_2" if labels[1:] else "transformer"
    found = load_file(copy / "adapter_model.safetensors")
    assert found[f"base_model.model.{last}.{theirs}.lora_B.weight"].equal(
        own[f"transformer.{theirs.replace('net_', 'net.')}.lora_B.weight"]
    )
    config = json.loads((copy / "adapter_config.json").read_text())
    assert config["r"] == config["lora_alpha"] == 2
    assert 2 * len(config["target_modules"]) == len(found) == len(labels) * len(own)


@pytest.mark.parametrize("is_lone", [False, True])
def test_weights_are_refused_without_their_own_branch(branched, is_lone):
    if is_lone:
        place = videodit.load(branched()).export("mine.safetensors", "comfyui")
        branch = Path("mine-branch-lora-use-bypass-loader.safetensors")
    else:
        branch = (folder := shutil.copytree(branched(), Path("copy"))) / BRANCH
        place = folder / PACKED
    assert SavedModel.open(str(place)).has_branch
    whole, tensors = branch.read_bytes(), load_file(branch)
    save_file({k: 2 * t for k, t in tensors.items()}, "other", {"videodit_id": "another"})
    save_file({k: 2 * t for k, t in tensors.items()}, "edited", metadata(branch))
    flipped = whole[:-1] + bytes([whole[-1] ^ 1])
    cases = [(Path("other").read_bytes(), "of another calibration"), (None, "is missing")]
    for contents, why in [*cases, (Path("edited").read_bytes(), "changed"), (flipped, "changed")]:
        branch.unlink() if contents is None else branch.write_bytes(contents)
        with pytest.raises(UserError, match=f"{branch.name}.*{why}"):
            SavedModel.open(str(place)).branch("transformer")


def test_a_branch_is_refused_as_a_lora_and_its_weights_as_a_base(branched, tiny_wan):
    folder = branched()
    for model in (tiny_wan, folder):
        with pytest.raises(UserError, match="low-rank branch of one calibrated model"):
            videodit.load(model, lora=[folder / BRANCH])
    base = [*SHORT, f"model.pretrained={tiny_wan}"]
    with pytest.raises(UserError, match="low-rank branch of one calibrated model"):
        train(Path("run"), f"adapter.merge=[{folder / BRANCH}]", base=base)
    # FP4 is never read as a base, but FP8 and a run's dense export are.
    shutil.copytree(tiny_wan / "transformer", "half")
    file = next(Path("half").glob("*.safetensors"))
    weights = {name: t.clone() for name, t in load_file(file).items()}
    save_file(weights, file, {NEEDS: metadata(folder / PACKED)[NEEDS]})
    with pytest.raises(UserError, match="wrong without its low-rank branch"):
        train(Path("run"), "model.transformer=half", base=base)
    save_file(load_file(folder / BRANCH), "bare.safetensors")
    with pytest.raises(UserError, match="applied twice"):
        videodit.load(folder, lora=["bare.safetensors"])


def test_without_its_folds_a_model_samples_the_same_and_takes_no_lora(branched):
    shutil.copytree(branched(), "copy")
    Path("copy/model.folds").unlink()
    assert not SavedModel.open(str(branched())).lacks_folds
    assert SavedModel.open(str(export("copy", "again", "--format=nvfp4"))).lacks_folds
    samples = [videodit.load(each).sample("a prompt").pixels for each in ("copy", branched())]
    assert samples[0].equal(samples[1])
    lora = {name: t for name, t in load_file(branched() / BRANCH).items() if "to_q" in name}
    save_file(lora, "style.safetensors")
    with pytest.raises(UserError, match=r"put back any \.folds"):
        videodit.load("copy", lora=["style.safetensors"])


def test_an_export_for_engines_says_if_it_rounds_calibrated_codes_again(branched, capsys):
    saved = SavedModel.open(str(branched()))
    apart = saved.config.precision.with_fused_scales(False)
    for name, precision in {"fused": saved.config.precision, "apart": apart}.items():
        model = replace(saved, config=saved.config.model_copy(update={"precision": precision}))
        formats.export(model, Store.at(name), formats.ExportOptions(format="modelopt"))
        assert ("rounds those weights again" in capsys.readouterr().out) == (name == "apart")


@pytest.mark.ci
def test_a_run_hands_on_the_branch_that_it_trained_and_the_folds(branched, tiny_wan):
    words = [f"init_from={branched()}", "validation.keep_best=false", "trainer.max_steps=2"]
    words += [
        f"model.pretrained={tiny_wan}",
        "precision.compute_dtype=fp32",
        "optim.relative_lr=0.5",
    ]
    run = train(Path("run"), *QAT, *words, "callbacks.export.formats=[nvfp4]", base=SHORT).dir
    places = (branched(), run, run / "export", run / "export-nvfp4")
    start, trained, *exports = (SavedModel.open(str(place)) for place in places)
    wanted = {name: t.bfloat16().float() for name, t in trained.branch("transformer").items()}
    assert any(not t.equal(wanted[name]) for name, t in start.branch("transformer").items())
    for saved in exports:
        torch.testing.assert_close(saved.branch("transformer"), wanted, rtol=0, atol=0)
        torch.testing.assert_close(saved.folds("transformer"), start.folds("transformer"))
    assert "two halves" in (run / "export/README.md").read_text()


def test_size_counts_the_branch_and_the_folds_and_an_absurd_rank_is_refused(
    branched, tiny_wan, capsys
):
    def refusal(*words):
        assert main(["quantize", str(tiny_wan), "out", *QUICK, *TINY, "--check", *words]) == 2
        return " ".join(capsys.readouterr().err.split())

    def smallest(*words):
        return 1e9 * float(re.search(r"takes (\S+)GB", refusal("--size=1KB", *words))[1])

    folder = branched()
    files = [folder / name for name in (PACKED, BRANCH, "model.folds")]
    assert sum(file.stat().st_size for file in files) <= smallest()
    factors = sum(t.nbytes for t in load_file(folder / BRANCH).values())
    assert smallest("--rank=4") - smallest() == pytest.approx(factors, abs=200)
    assert smallest("--format=vllm-omni") - smallest() >= factors
    Path("mine-needs-branch-lora.safetensors").write_text("an earlier one")
    words = ["quantize", str(tiny_wan), "mine.safetensors", "--format=comfyui", *QUICK, "--check"]
    assert main(words) == 2 and "mine-needs-branch-lora" in capsys.readouterr().err
    assert "as large as they are in bf16: use at most" in refusal("--rank=500")
