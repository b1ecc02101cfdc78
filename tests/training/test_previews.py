"""Every prompt is previewed as it asks, and the run's page shows them."""

import json
import shlex
import shutil
from html import unescape
from pathlib import Path
from re import findall

import numpy as np
import pytest

import videodit
from tests.support.runs import SHORT, listing, train
from tests.support.videos import decode, write_clips, write_image
from videodit.cli.main import main

HOSTILE = "<img src=x onerror=alert(1)> & co"
PROMPTS = f"""# a comment
[trigger] waves --seed 3
[trigger] waves --d 3 --m 0
[trigger] waves --seed 4
{HOSTILE} --w 64 --h 32 --f 9
"""


@pytest.fixture(scope="module")
def watched(tiny_wan, tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    (folder / "prompts.txt").write_text(PROMPTS)
    settings = [
        f"model.pretrained={tiny_wan}", "adapter=lora", "optim.lr=0.02", "data.trigger=ohwx",
        f"data.train={write_clips(folder / 'clips', 2)}", f"data.val={folder / 'prompts.txt'}",
        "validation.every=2", "checkpoint.keep=1",
    ]  # fmt: skip
    return train(json.dumps(f"{folder}/it's $mine"), *settings, base=SHORT).dir


def test_each_prompt_has_its_own_seed_size_and_strength(watched):
    before, after = (
        [decode(path) for path in sorted(watched.glob(f"videos/step-00000{step}/*"))]
        for step in (0, 6)
    )
    assert listing(watched / "videos/step-000006")[0] == "00-ohwx_waves.mp4"
    assert [video.shape[:3] for video in after] == [(5, 32, 32)] * 3 + [(9, 32, 64)]
    assert np.array_equal(before[0], before[1]) and not np.array_equal(before[0], before[2])
    assert np.array_equal(after[1], before[1]) and not np.array_equal(after[0], before[0])


def test_sample_gives_each_line_of_the_same_file_the_video_that_validation_gave_it(watched):
    prompts = watched.parent / "prompts.txt"
    assert main(["sample", str(watched), f"--prompts={prompts}", "--out=videos"]) == 0
    assert listing("videos") == listing(watched / "videos/step-000006")
    ours, previews = (
        [decode(Path(folder, name)).astype(float) for name in listing("videos")]
        for folder in ("videos", watched / "videos/step-000006")
    )
    of_the_lora = np.abs(previews[0] - previews[1]).mean()
    for video, preview in zip(ours, previews, strict=True):
        assert np.abs(video - preview).mean() < 0.3 * of_the_lora  # H.264 magnifies rounding


def test_a_prompt_given_in_python_gets_the_models_trigger(watched):
    model = videodit.load(watched)
    assert model.sample("[trigger] waves").pixels.equal(model.sample("ohwx waves").pixels)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("val.csv", "image,prompt\nface.png,a man"),
        ("val.json", '[{"image": "face.png", "prompt": "a man"}]'),
        ("val.txt", "a man --i face.png"),
    ],
)
def test_a_picture_and_a_prompt_in_any_table_start_a_video(name, text):
    write_image(Path("face.png"), (200, 0, 0))
    Path(name).write_text(text)
    config = videodit.compose([*SHORT, "task=i2v", "validation.every=1", f"data.val={name}"])
    (clip,) = videodit.samples(config, "val")
    assert (clip.caption, clip.pixels, clip.shape.frames) == ("a man", None, 5)
    assert clip.extras["source.0"][0, 0, 0].tolist() == [200, 0, 0]


def test_an_empty_prompt_beside_a_trigger_previews_the_trigger():
    Path("val.csv").write_text("prompt,seed\n,3\n,4")
    train("run", "data.val=val.csv", "data.trigger=ohwx", "validation.every=6")
    first, second = (decode(f"run/videos/step-000006/0{n}-ohwx.mp4") for n in (0, 1))
    assert not np.array_equal(first, second)


def test_a_prompt_whose_video_is_missing_is_still_sampled():
    rows = [{"caption": text, "video_path": f"{text}.mp4"} for text in ("cat", "dog")]
    Path("validation.json").write_text(json.dumps({"data": rows}))
    train("run", "data.val=validation.json", "validation.every=6")
    assert listing("run/videos/step-000006") == ["00-cat.mp4", "01-dog.mp4"]


@pytest.mark.parametrize(
    ("line", "message"), [("a --seed x", "a whole number"), ("a --strength 0.5", "adapter=lora")]
)
def test_an_option_that_cannot_be_followed_is_refused(line, message):
    Path("val.txt").write_text(line)
    with pytest.raises(videodit.UserError, match=message):
        train("run", "data.val=val.txt", "validation.every=6")


def test_the_pages_command_exports_a_step_whose_checkpoint_is_gone(watched, monkeypatch):
    page = (watched / "index.html").read_text()
    assert "<img" not in page and "data-unfinished>" not in page and "://" not in page
    commands = [shlex.split(unescape(text)) for text in findall("<code>(.*?)</code>", page)]
    assert [words[1] for words in commands] == ["export", "quantize"] * 3
    assert listing(watched / "checkpoints") == ["step-000006"]
    monkeypatch.chdir(shutil.copytree(watched, "moved"))
    assert main(commands[-2][1:]) == 0
    assert Path("it's $mine-2.safetensors").is_file()


def test_previews_of_one_prompt_are_labelled_with_the_options_that_set_them_apart(watched):
    page = (watched / "index.html").read_text()
    labels = findall('<th><p>(.*?)</p>(?:<p class="note">(.*?)</p>)?', page)
    assert [(unescape(caption), options) for caption, options in labels] == [
        ("ohwx waves", "seed 3"),
        ("ohwx waves", "seed 3, strength 0"),
        ("ohwx waves", "seed 4"),
        (HOSTILE, ""),
    ]


def test_the_page_is_current_during_the_run_and_leaves_a_users_own_alone(capsys):
    pages = {}

    class Reader(videodit.RunCallback):
        def after_step(self, module, metrics, batches):
            pages[module.step] = Path("run/index.html").read_text()

    videodit.train(videodit.compose([*SHORT, "run.dir=run"]), callbacks=[Reader()])
    assert "Step 4 of 6" in pages[4] and "train/loss" in pages[4]
    assert " checkpoints/step-000002" in pages[4] and "step-000002" not in pages[6]

    Path("run/index.html").write_text("mine")
    train("run", "trainer.max_steps=8", base=SHORT)
    assert Path("run/index.html").read_text() == "mine"
    assert " ".join(capsys.readouterr().out.split()).count("page was not written") == 1


@pytest.mark.ci
def test_the_page_plays_in_step_in_a_browser_and_loads_nothing_from_outside(watched):
    from playwright.sync_api import sync_playwright

    row = "[...document.querySelector('.clip').querySelectorAll('video')]"
    moved = Path(shutil.copytree(watched, "moved")).absolute()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, problems = browser.new_page(viewport={"width": 1600, "height": 700}), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda r: r.url.startswith(moved.as_uri()) or problems.append(r.url))
        page.goto((moved / "index.html").as_uri())
        assert page.title() == "it's $mine" and HOSTILE in page.inner_text(".steps")
        assert page.locator(".clip").count() == 4 and page.locator("svg").count() >= 2
        page.wait_for_function(f"{row}.every(v => v.currentTime > 0.1 && v.videoWidth == 32)")
        page.click("button")
        states = page.evaluate(f"{row}.map(v => [v.paused, v.currentTime])")
        assert states == [[True, states[0][1]]] * 4

        last = page.locator("video").last
        assert last.get_attribute("src") is None  # it is out of view
        last.scroll_into_view_if_needed()
        page.wait_for_function("v => v.videoWidth == 64 && !v.paused", arg=last.element_handle())
        assert not problems
