import json
import math
import re
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional as F
from transformers import Dinov2Config, Dinov2Model

import videodit
from tests.support.runs import SMALL, listing
from tests.support.videos import write_clips
from videodit.cli.main import main
from videodit.evaluation.compare import short_name
from videodit.evaluation.eval_set import EvalSet
from videodit.evaluation.frechet import Features
from videodit.evaluation.significance import likeness_verdict, verdict
from videodit.media.similarity import compare, movement

HOSTILE = '<img src=x onerror="document.title=1"> & </script>'
SIZE = ["data.frames=5", "data.height=32", "data.width=32", "validation.steps=2"]
SIZE_IN_FP32 = [*SIZE, "precision.compute_dtype=fp32"]
pytestmark = pytest.mark.usefixtures("no_dinov2")


def packed(source, out, *overrides, calibrated=True):
    """A rounded export, whose record may say that it is calibrated."""
    words = [
        str(source),
        str(out),
        "--format=nvfp4",
        "--nearest",
        "--calibration-passes=1",
        *overrides,
    ]
    assert main(["export", *words]) == 0
    record = Path(out, "videodit.json")
    more = (
        {"calibration": {"experts": {"transformer": {"exported": "calibrated"}}}}
        if calibrated
        else {}
    )
    record.write_text(json.dumps(json.loads(record.read_text()) | more | {"checksum": None}))
    return str(out)


def report_in(folder):
    return json.loads(Path(folder, "report.json").read_text())


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """The documented recipe, at a small size."""
    folder = tmp_path_factory.mktemp("compare")
    clips = write_clips(folder / "clips", 2, "<b>clip", frames=20)
    next(clips.glob("*0.txt")).write_text(HOSTILE)
    settings = [
        *SMALL,
        f"data.train={clips}",
        "data.frames=17",
        "validation.every=3",
        "optim.lr=0.02",
    ]
    assert (
        main(["train", "-m", "precision=bf16,nvfp4_qat", *settings, f"run.dir={folder / 'ab'}"])
        == 0
    )
    runs = [str(folder / "ab" / f"precision-{name}") for name in ("bf16", "nvfp4_qat")]
    assert main(["compare", *runs, f"--out={folder / 'report'}", "--seeds=2"]) == 0
    return *runs, folder / "report"


@pytest.mark.ci
def test_the_report_scores_the_dense_run_and_the_two_packed_exports(sweep):
    dense, _, report = sweep
    assert listing(report) == ["ptq", "qat", "report.html", "report.json"]
    found = json.loads((report / "report.json").read_text())
    for key, source in {"dense": dense, "ptq": report / "ptq", "qat": report / "qat"}.items():
        settings = ["validation.seed=1", f"data.val={report.parent / 'clips'}"]
        assert main(["evaluate", str(source), *settings, f"--out={key}.json"]) == 0
        expected = json.loads(Path(f"{key}.json").read_text())
        assert found[key]["by_seed"]["ms_ssim"][1] == pytest.approx(expected["ms_ssim"])
        assert found[key]["by_seed"]["loss"][1] == pytest.approx(expected["loss"])
        assert found[key]["ms_ssim"] == pytest.approx(sum(found[key]["by_seed"]["ms_ssim"]) / 2)
    assert len({found[key]["psnr"] for key in found["arms"]}) == 4
    sizes = [found[key]["bytes"] for key in ("qat", "ptq", "fp8", "dense")]
    assert sizes[0] == sizes[1] < sizes[2] < sizes[3]
    assert {"won_back", "verdict", "ptq_loss", "qat_gain"} <= found.keys()
    assert found["warnings"] == []
    page = (report / "report.html").read_text()
    assert "<img src=x" not in page and str(report.parent) not in page + json.dumps(found)


@pytest.mark.ci
def test_each_trained_row_has_curves_in_a_colour_of_its_own(sweep):
    dense, qat, _ = sweep
    shutil.copytree(qat, "again")
    assert main(["compare", dense, qat, "again", "--seeds=1", "--out=o"]) == 0
    page = Path("o/report.html").read_text()
    legend = re.findall('<b class="(.*?)">', page)
    assert len(set(legend)) == 3
    assert re.findall('<polyline class="(.*?)"', page) == legend * 3


def test_it_warns_of_other_differences_and_scores_prompts_against_dense(sweep, capsys):
    dense, qat, report = sweep
    Path("prompts.txt").write_text("a cat")
    earlier = f"{dense}/checkpoints/step-000004"
    assert main(["compare", earlier, qat, "--out=out", "--seeds=1", "data.val=prompts.txt"]) == 0
    found = json.loads(Path("out/report.json").read_text())
    assert "differ in more than precision: steps taken (4 and 6)" in found["warnings"][0]
    assert found["dense"]["ms_ssim"] == pytest.approx(1) and "PSNR" in found["verdict"]
    assert "QAT learned from clips" in found["warnings"][1]
    for words, message in [
        ([qat, dense, "--out=new"], "give the dense run first"),
        ([dense, qat, f"--out={report}"], "add --force"),
        ([dense, f"{report}/qat", f"--out={report}", "--force"], "would delete"),
        ([f"{report}/ptq", qat, "--out=new"], "give the dense model first"),
        ([dense, qat, dense, "--out=new"], "is dense"),
        ([dense, qat, "--out=new", "--dinov2=folder"], "prompts with no video"),
        ([dense, qat, "--out=new", "--dinov2=gone", "--prompts=prompts.txt"], "does not exist"),
        ([dense, qat, "--out=new", "--prompts=prompts.txt", "validation.clips=2"], "every line"),
        ([dense, qat, "--out=new", "--prompts=prompts.txt", "data.val=x"], "remove one of them"),
        ([dense, qat, "--out=new", "--seeds=1000000000"], "at most"),
    ]:
        assert main(["compare", *words]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.ci
def test_packed_exports_take_their_places_by_how_they_were_made(sweep):
    dense, _, report = sweep
    fewer = packed(dense, "a=b", "precision=nvfp4_qat", "precision.exclude=ffn")
    models = [dense, f"{report}/qat", packed(dense, "calibrated"), fewer, f"{report}/ptq"]
    assert main(["compare", *models, "--out=out", "--seeds=2", "--no-fp8"]) == 0
    found, of_runs = report_in("out"), report_in(report)
    assert found["arms"] == ["dense", "ptq", "calibrated", "calibrated_2", "qat"]
    assert listing("out") == ["report.html", "report.json"]
    for key in ("dense", "ptq", "qat"):
        assert found[key]["by_seed"] == of_runs[key]["by_seed"]
    assert found["warnings"] == [
        "Calibrated 2 and QAT do not quantize the same layers in the same format."
    ]
    assert "calibration in MS-SSIM" in found["verdict"]


def test_a_pretrained_model_and_a_packed_export_are_compared_on_bare_prompts(tiny_wan):
    packed(tiny_wan, "packed", *SIZE_IN_FP32, f"data.train={write_clips(Path('clips'), 1)}")
    shutil.rmtree("clips")
    Path("prompts.txt").write_text(f"a cat\n\n{HOSTILE}\n")
    size = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 56}
    Dinov2Model(Dinov2Config(**size, image_size=224)).save_pretrained("dinov2")
    flags = ["--prompts=prompts.txt", "--dinov2=dinov2", "--seeds=1", "--out=out"]
    assert main(["compare", str(tiny_wan), "packed", *flags]) == 0

    found = report_in("out")
    assert found["arms"] == ["dense", "ptq", "calibrated", "calibrated_unpaired", "fp8"]
    assert found["clips"] == 2
    dense = videodit.load(tiny_wan, SIZE_IN_FP32).sample("a cat").pixels
    own = videodit.load("packed").sample("a cat").pixels
    features = Features("dinov2", "dinov2", torch.device("cpu"))
    distance = 1 - F.cosine_similarity(features(own).double(), features(dense).double()).mean()
    expected = compare(own, dense) | movement(own) | {"dinov2": distance.item()}
    first = {metric: values[0] for metric, values in found["calibrated"]["by_sample"].items()}
    assert first == pytest.approx(expected, rel=1e-4)
    alone = ["validation.paired=false"]
    rounded = videodit.load(tiny_wan, [*SIZE_IN_FP32, *alone, "precision=nvfp4_qat"])
    for key, model in {
        "ptq": rounded,
        "calibrated_unpaired": videodit.load("packed", alone),
    }.items():
        psnr = compare(model.sample("a cat").pixels, dense)["psnr"]
        assert found[key]["by_sample"]["psnr"][0] == pytest.approx(psnr, rel=1e-4) != first["psnr"]
    assert found["ptq"]["psnr"] < found["fp8"]["psnr"] < found["dense"]["psnr"] == 100
    assert [found[key]["emulated"] for key in found["arms"]] == [False, *[True] * 4]
    assert "DINOv2 distance" in found["verdict"]
    assert found["warnings"] == ["There is no prompt match without videodit/not-cached."]
    page = Path("out/report.html").read_text()
    assert page.count("s, emulated</td>") == 4 and "<img src=x" not in page


@pytest.mark.ci
def test_a_comparison_of_models_merges_adapters_takes_pictures_and_holds_one_model(
    tiny, monkeypatch, capsys
):
    source, clips = str(tiny("ti2v")), write_clips(Path("clips"), 1)
    settings = [*SIZE_IN_FP32, "task=i2v", f"data.train={clips}"]
    calibrated = videodit.load(packed(source, "out", *settings), offload=True)
    width = calibrated.config.model.build("transformer").blocks[0].attn1.to_q.in_features
    factors = {"lora_A": torch.randn(2, width), "lora_B": torch.randn(width, 2)}
    save_file(
        {f"transformer.blocks.0.attn1.to_v.{k}.weight": v for k, v in factors.items()},
        "lora.safetensors",
    )
    denoisers, sample = [], EvalSet.sample

    def watched(eval_set, model, *rest):
        loaded = vars(model).get("denoiser")
        assert model.offloads and all(earlier() in (None, loaded) for earlier in denoisers)
        if loaded is None:
            denoisers.append(weakref.ref(model.denoiser))
        return sample(eval_set, model, *rest)

    monkeypatch.setattr(EvalSet, "sample", watched)
    dense = videodit.load(source, settings, lora=["lora.safetensors"])
    denoisers.append(weakref.ref(dense.denoiser))
    common = {"seeds": 1, "accelerator": "cpu", "out": "report"}
    found = videodit.compare(dense, calibrated, prompts=["a cat", "a dog"], **common).summary
    assert (report_in("report")["clips"], found["against"]) == (2, "dense")
    # This export lacks the adapter, which the other three candidates have.
    assert found["calibrated"]["psnr"] < found["ptq"]["psnr"] < found["fp8"]["psnr"] < 100
    assert found["won_back"] is None and found["data"].endswith("pictures from clips")
    for text in (capsys.readouterr().out, Path("report/report.html").read_text()):
        assert "There is no DINOv2 distance" in text

    found = videodit.compare(dense, calibrated, force=True, **common).summary
    assert (found["against"], len(denoisers)) == ("clips", 9)
    assert found["warnings"] == ["There is no prompt match without videodit/not-cached."]


@pytest.mark.parametrize(
    "location",
    [
        "/home/a user/clips.tar",
        "https://me:secret@host/a/clips.tar?sig=b/c",
        r"C:\Users\me\clips.tar",
    ],
)
def test_a_report_names_a_file_without_its_folder_or_signature(location):
    assert short_name(location) == "clips.tar"


def test_the_verdict_on_prompts_gives_shares_of_the_squared_error_and_of_the_distance():
    ptq, gain = [30.0, 35.0, 25.0], 10 * math.log10(4)
    psnr = {"dense": [100.0] * 3, "ptq": ptq, "calibrated": [db + gain for db in ptq]}
    psnr["qat"] = [db - gain + noise for db, noise in zip(ptq, [0.01, -0.01, 0], strict=True)]
    distances = {"dense": [0, 0, 0], "ptq": [0.2, 0.2, 0.2], "calibrated": [0.09, 0.1, 0.11]}
    distances["qat"] = [0.1, 0.3, 0.2]
    scores = {key: {"psnr": psnr[key], "dinov2": distances[key]} for key in psnr}
    found = likeness_verdict(scores, {"calibrated": "Calibrated", "qat": "QAT"})
    # Student's t is 4.303 here, so half is left, within a factor of exp(4.303 * 0.1 / sqrt(3)).
    assert found["verdict"] == (
        "Rounding leaves a PSNR of 30.0 dB to the dense samples. Calibrated wins back 75% "
        "(75 to 75) of rounding's squared error, and wins back 50% (36 to 61) of rounding's DINOv2 "
        "distance. QAT adds 300% (298 to 302) to rounding's squared error, and is within the noise "
        "of rounding's DINOv2 distance. QAT scores 12 ± 0.025 dB below calibration in PSNR."
    )
    assert found["won_back"] is None
    del scores["qat"]
    assert likeness_verdict(scores, {"calibrated": "C"})["won_back"] == pytest.approx(0.75)


def test_a_share_of_a_distance_ends_under_all_of_it_and_few_samples_are_named():
    psnr = {"dense": [100.0] * 2, "ptq": [30.0, 31.0], "calibrated": [36.0, 39.0], "fp8": [40, 41]}
    far = {"dense": [0, 0], "ptq": [0.1, 0.3], "calibrated": [0.02, 0.04], "fp8": [0.01, 0.02]}
    scores = {key: {"psnr": psnr[key], "dinov2": far[key]} for key in psnr}
    found = likeness_verdict(scores, {"calibrated": "C"})
    gain = found["gains"]["calibrated"]["dinov2"]
    assert gain["share_interval"][0] < gain["share"] < gain["share_interval"][1] < 1
    assert found["won_back"] is None and "2 samples of each" in found["verdict"]


def test_a_share_on_clips_has_the_ends_at_which_a_paired_test_just_rejects_it():
    from scipy.stats import ttest_rel

    dense, ptq, qat = np.array([[0.90, 0.95, 0.89], [0.80, 0.81, 0.79], [0.87, 0.93, 0.86]])
    found = verdict({"dense": list(dense), "ptq": list(ptq), "qat": list(qat)})
    for end in found["gains"]["qat"]["ms_ssim"]["share_interval"]:
        assert ttest_rel(qat - ptq, end * (dense - ptq)).pvalue == pytest.approx(0.05, abs=1e-4)


def test_shares_are_of_what_a_chosen_baseline_loses():
    scores = {"dense": [0.9, 0.8], "ptq": [0.5, 0.4], "qat": [0.8, 0.7], "qat_2": [0.85, 0.75]}
    found = verdict(scores, {"qat_2": "Mine"}, ("qat", "QAT"))
    assert found["won_back"] == pytest.approx(0.5) and "that QAT loses" in found["verdict"]
    assert found["ptq_loss"]["mean"] == pytest.approx(0.4)
    psnr = {"dense": 100.0, "ptq": 20.0, "qat": 30.0, "qat_2": 40.0}
    found = likeness_verdict(
        {key: {"psnr": [db, db + 1]} for key, db in psnr.items()}, {"qat_2": "Mine"}, ("qat", "QAT")
    )
    assert "Mine wins back 90% (90 to 90) of QAT's squared error" in found["verdict"]


@pytest.mark.parametrize(
    ("ptq", "qat", "words"),
    [
        ([0.80, 0.81, 0.79], [0.875, 0.885, 0.866], "wins back 75%"),
        ([0.80, 0.81, 0.79], [0.83, 0.78, 0.80], "above PTQ in MS-SSIM, which is within the noise"),
        ([0.80, 0.81, 0.79], [0.70, 0.71, 0.691], "below PTQ in MS-SSIM."),
        ([0.91, 0.89, 0.89], [0.96, 0.94, 0.941], "is within the noise, so there is no share"),
    ],
)
def test_the_verdict_says_what_is_noise(ptq, qat, words):
    found = verdict({"dense": [0.90, 0.91, 0.89], "ptq": ptq, "qat": qat})
    assert words in found["verdict"]
    assert (found["won_back"] is None) == ("wins back" not in words)


@pytest.mark.ci
def test_the_page_plays_in_step_in_a_browser_and_loads_nothing(sweep):
    from playwright.sync_api import sync_playwright

    shown = "[...document.querySelector('.clip').querySelectorAll('figure:not([hidden]) video')]"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        problems = []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r.url))
        page.goto(Path(shutil.copy(sweep[2] / "report.html", "alone.html")).absolute().as_uri())
        assert page.title() == "Did QAT help?" and HOSTILE in page.inner_text(".clip")
        assert "<b>clip0.mp4" in page.inner_text(".clip")
        page.wait_for_function(f"{shown}.every(v => v.currentTime > 0.2 && v.videoWidth == 32)")
        page.click("button")
        paused = page.evaluate(f"{shown}.map(v => [v.paused, v.currentTime])")
        assert len(paused) == 5 and all(state == [True, paused[0][1]] for state in paused)
        before = page.evaluate(f"{shown}.map(v => v.src)")
        page.select_option("select", "1")
        page.wait_for_function(f"{shown}.every(v => v.duration > 0)")
        after = page.evaluate(f"{shown}.map(v => v.src)")
        assert [a == b for a, b in zip(before, after, strict=True)] == [True] + [False] * 4
        page.locator("input").first.fill("0.5")
        assert page.evaluate(f"{shown}.map(v => v.currentTime / v.duration)") == pytest.approx(
            [0.5] * 5, abs=0.01
        )
        assert [page.locator(s).count() for s in ("#scores tr", "#layers tr", "polyline")] == [
            5,
            21,
            6,
        ]
        assert problems == []
