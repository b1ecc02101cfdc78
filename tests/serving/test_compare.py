import json
import shutil
from pathlib import Path

import pytest

from tests.support.runs import SMALL, listing
from tests.support.videos import write_clips
from videodit.cli.main import main
from videodit.serving.verdicts import verdict

HOSTILE = '<img src=x onerror="document.title=1"> & </script>'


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
    for arm, source in {"dense": dense, "ptq": report / "ptq", "qat": report / "qat"}.items():
        assert main(["evaluate", str(source), "validation.seed=1", f"--out={arm}.json"]) == 0
        expected = json.loads(Path(f"{arm}.json").read_text())
        assert found[arm]["by_seed"]["ms_ssim"][1] == pytest.approx(expected["ms_ssim"])
        assert found[arm]["by_seed"]["loss"][1] == pytest.approx(expected["loss"])
        assert found[arm]["ms_ssim"] == pytest.approx(sum(found[arm]["by_seed"]["ms_ssim"]) / 2)
    assert len({found[arm]["psnr"] for arm in ("dense", "ptq", "qat")}) == 3
    assert found["qat"]["bytes"] == found["ptq"]["bytes"] < found["dense"]["bytes"]
    assert found["warnings"] == []
    assert "<img src=x" not in (report / "report.html").read_text()


@pytest.mark.ci
def test_it_warns_of_other_differences_and_scores_prompts_against_dense(sweep, capsys):
    dense, qat, report = sweep
    Path("prompts.txt").write_text("a cat")
    earlier = f"{dense}/checkpoints/step-000004"
    assert main(["compare", earlier, qat, "--out=out", "--seeds=1", "data.val=prompts.txt"]) == 0
    found = json.loads(Path("out/report.json").read_text())
    assert "differ in more than precision: steps taken (4 and 6)" in found["warnings"][0]
    assert found["dense"]["ms_ssim"] == pytest.approx(1) and "no verdict" in found["verdict"]
    for words, message in [
        ([qat, dense, "--out=new"], "give the dense run first"),
        ([dense, qat, f"--out={report}"], "add --force"),
    ]:
        assert main(["compare", *words]) == 2
        assert message in capsys.readouterr().err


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
        assert len(paused) == 4 and all(state == [True, paused[0][1]] for state in paused)
        before = page.evaluate(f"{shown}.map(v => v.src)")
        page.select_option("select", "1")
        page.wait_for_function(f"{shown}.every(v => v.duration > 0)")
        after = page.evaluate(f"{shown}.map(v => v.src)")
        assert [a == b for a, b in zip(before, after, strict=True)] == [True, False, False, False]
        page.locator("input").first.fill("0.5")
        assert page.evaluate(f"{shown}.map(v => v.currentTime / v.duration)") == pytest.approx(
            [0.5] * 4, abs=0.01
        )
        assert [page.locator(s).count() for s in ("#scores tr", "#layers tr", "polyline")] == [
            4,
            21,
            6,
        ]
        assert problems == []
