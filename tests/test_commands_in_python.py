"""`Model.export`, `Model.quantize` and `videodit.compare`, as a notebook uses them."""

import json
import sys
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import videodit
from tests.support.runs import QAT, SMALL, exported_weights, listing, train
from videodit.cli.main import main
from videodit.lora.files import as_changes
from videodit.quant import NVFP4QAT
from videodit.quant.calibration import effort

pytestmark = pytest.mark.usefixtures("no_dinov2")
BASE = [*SMALL, "precision.compute_dtype=fp32", "trainer.max_steps=2", "validation.steps=4"]
LAYER = "blocks.0.attn1.to_v"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return train(tmp_path_factory.mktemp("dense"), base=BASE)


@pytest.fixture
def lora():
    """A LoRA's file, and what it adds to the weight of `LAYER`."""
    down, up = torch.randn(2, 32), torch.randn(32, 2) / 10
    factors = {f"transformer.{LAYER}.lora_{k}.weight": x for k, x in [("A", down), ("B", up)]}
    save_file(factors, "lora.safetensors")
    return "lora.safetensors", up @ down


@pytest.fixture
def in_notebook(monkeypatch):
    """The overrides for a precision whose class is in `__main__`."""
    monkeypatch.setattr(
        sys.modules["__main__"],
        "Mine",
        type("Mine", (NVFP4QAT,), {"__module__": "__main__"}),
        raising=False,
    )
    return [*QAT, "precision._target_=__main__.Mine"]


def test_an_export_is_the_commands_and_loads_no_model(dense):
    model = videodit.load(dense.dir)
    assert model.export(Path("ours")) == Path("ours").absolute()
    assert "denoiser" not in vars(model)
    assert main(["export", str(dense.dir), "theirs"]) == 0
    assert exported_weights("ours").equal(exported_weights("theirs"))
    assert model.export("one.safetensors", "comfyui", dtype="bf16").is_file()


def test_an_export_holds_the_loras_of_its_model_and_does_not_take_them_again(dense, lora):
    file, change = lora
    model = videodit.load(dense.dir, lora=[{"path": file, "scale": 0.5}])
    weights = "transformer/diffusion_pytorch_model.safetensors"
    ours, plain = (
        load_file(each / weights) for each in (model.export("out"), dense.dir / "export")
    )
    plain[f"{LAYER}.weight"] += 0.5 * change
    torch.testing.assert_close(ours, plain)
    with pytest.raises(videodit.UserError, match="already"):
        videodit.load("out", lora=[file])
    with pytest.raises(videodit.UserError, match="remove --lora"):
        model.export("adapter", "lora")
    packed = videodit.load(dense.dir).export("packed", "nvfp4", nearest=True, calibration_passes=1)
    again = videodit.load(packed, lora=[file]).export("again", "nvfp4")
    (branch,) = as_changes(videodit.load(again).saved.branch("transformer")).values()
    torch.testing.assert_close(
        branch.up.float() @ branch.down.float(), change, rtol=0.02, atol=0.01
    )


def test_quantizing_frees_the_loaded_weights_and_returns_its_report(dense, lora, monkeypatch):
    monkeypatch.setitem(effort.EFFORTS, "quick", effort.Effort(8, 4096, 4))
    model = videodit.load(dense.dir, lora=[lora[0]])
    before, loaded = model.sample("a cat").pixels, weakref.ref(model.denoiser)
    options = {"prompts": ["a", "b", "c", "<i>d"], "effort": "quick", "samples": 3, "seeds": 1}
    model.quantize("out", check=True, **options)
    assert listing(".") == [lora[0]] and loaded() is not None
    result = model.quantize("out", **options)
    assert loaded() is None and model.sample("a cat").pixels.equal(before)
    assert result.dir == Path("out").absolute()
    assert result.errors["transformer"].keys() == {"calibrated", "rounded"}
    assert (
        result.report.verdict == json.loads(Path("out-report/report.json").read_text())["verdict"]
    )
    assert list(result.report.scores) == ["Dense", "Rounded (PTQ)", "Calibrated", "FP8"]
    assert result._repr_html_().startswith("<iframe") and "<i>" not in result._repr_html_()


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("export", {"format": "onnx"}, "format=onnx should be 'diffusers'"),
        ("export", {"passes": 2}, "passes is not an option: use .*calibration_passes"),
        ("export", {"calibration_passes": 2}, "no effect on --format diffusers"),
        ("quantize", {"size": "big"}, "size=big is not a size such as"),
        ("quantize", {"size": "1KB"}, "the smallest model takes"),
        ("quantize", {"effort": "least"}, "quick or standard or thorough"),
        ("quantize", {"samples": 0}, "use at least 2"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_is_written(dense, command, options, message):
    with pytest.raises(videodit.UserError, match=message):
        getattr(videodit.load(dense.dir), command)("out", **options)
    assert listing(".") == []


def test_a_dense_model_that_is_loaded_in_a_precision_is_not_called_qat(dense):
    rounded = videodit.load(dense, ["precision=nvfp4_qat"])
    report = videodit.compare(dense, rounded, seeds=1, fp8=False, out="report")
    assert list(report.scores) == ["Dense", "Rounded (PTQ)"]


@pytest.mark.ci
def test_a_notebooks_precision_is_compared_under_its_name_with_the_built_in_one(dense, in_notebook):
    built_in = train("qat", *QAT, base=BASE)
    mine = train("mine", *in_notebook, "optim.lr=0.01", base=BASE)
    models = dense, {"<i>QAT": built_in.dir}, videodit.load(mine.dir)
    report = videodit.compare(*models, baseline="<i>QAT", seeds=2, fp8=False, out="report")
    scores = report.scores
    assert list(scores) == ["Dense", "Rounded (PTQ)", "<i>QAT", "Mine"]
    gain = report.summary["gains"]["qat_2"]["ms_ssim"]["mean"]
    assert gain == pytest.approx(scores["Mine"]["ms_ssim"] - scores["<i>QAT"]["ms_ssim"])
    assert report.verdict.startswith("Mine scores") and "<i>QAT in MS-SSIM" in report.verdict
    page = Path("report/report.html").read_text()
    assert "<i>QAT" not in page and "&lt;i&gt;QAT" in page
    assert page.count("<polyline") % 3 == 0 < page.count("<polyline")  # a curve for each run
    assert "weight_scale" in str(load_file("report/qat_2/transformer/model.safetensors").keys())

    for options, message in [({"baseline": "Dense"}, "use Rounded"), ({"seeds": 0}, "seeds=0")]:
        with pytest.raises(videodit.UserError, match=message):
            videodit.compare(*models, out="new", **options)
    assert main(["compare", str(dense.dir), "qat", "mine", "--names=A,A", "--out=new"]) == 2
    assert main(["compare", str(dense.dir), "qat", "mine", "--names=A", "--out=new"]) == 2
    assert not Path("new").exists()


@pytest.mark.ci
def test_a_notebooks_precision_is_exported_and_quantized(in_notebook, monkeypatch):
    monkeypatch.setitem(effort.EFFORTS, "quick", effort.Effort(8, 4096, 4))
    model = videodit.load(train("mine", *in_notebook, base=BASE).dir)
    packed = model.export("packed", "nvfp4", nearest=True, calibration_passes=1)
    result = model.quantize("out", effort="quick", samples=3, seeds=1)
    assert "Calibrated, Mine" in result.report.scores
    for each in (packed, result.dir):
        assert type(videodit.load(each).config.precision).__name__ == "Mine"
