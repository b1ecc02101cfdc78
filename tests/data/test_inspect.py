import base64
import io
import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np

from tests.support.runs import SHORT, SMALL, rows, train
from tests.support.sources import open_source, read_all
from tests.support.videos import decode, write_clips, write_image
from videodit.cli.main import main
from videodit.models.wan import Wan

HOSTILE = '<script>alert("x")</script> & [bold]'


class Page(HTMLParser):
    def __init__(self, path="inspect.html"):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)

    def videos(self):
        sources = (attributes["src"] for tag, attributes in self.tags if tag == "video")
        return [decode(io.BytesIO(base64.b64decode(src.partition(",")[2]))) for src in sources]


def test_inspect_counts_lists_and_shows_what_the_model_will_see(capsys):
    write_clips(Path("a"), 3), write_clips(Path("b"), 1, "<i>")
    write_image(Path("b/still.png")).with_suffix(".txt").write_text(HOSTILE)
    Path("a/clip2.mp4").write_text("broken")
    assert main(["inspect", *SMALL, "data.train=a,b", "data.weights=[3,1]"]) == 0
    printed, page = capsys.readouterr().out, Page()
    for fact in [
        "2 samples, 75.0% of the mix",
        "2 of 5x32x32",
        "1 of 1x32x32",
        "clip2.mp4: it cannot be decoded",
    ]:
        assert fact in printed
        assert any(fact in text for text in page.text)
    assert {HOSTILE, "<i>0.mp4"} <= set(page.text)
    assert [tag for tag, _ in page.tags if tag in ("script", "i", "img")] == ["img"]
    expected = read_all(open_source("a"))["clip0.mp4"].pixels.numpy()
    assert len(page.videos()) == 3
    assert np.abs(page.videos()[0].astype(int) - expected).mean() < 15


def test_latents_are_shown_decoded():
    write_clips(Path("clips"), 3)
    assert main(["encode", *SMALL, "data.train=clips"]) == 0
    assert main(["inspect", *SMALL, "data.train=encoded", "--samples", "2", "--out", "x.html"]) == 0
    assert [video.shape for video in Page("x.html").videos()] == [(5, 32, 32, 3)] * 2


def test_one_vae_decodes_both_splits(monkeypatch):
    write_clips(Path("clips"), 1)
    assert main(["encode", *SMALL, "data.train=clips"]) == 0
    loads, load = [], Wan.load_codec
    monkeypatch.setattr(Wan, "load_codec", lambda *given: loads.append(1) or load(*given))
    both = ["data.train=encoded", "data.val=encoded", "validation.every=1"]
    assert main(["inspect", *SMALL, *both]) == 0
    assert (len(Page().videos()), len(loads)) == (2, 1)


def test_captions_past_the_token_limit_are_counted(tiny_wan, capsys):
    write_clips(Path("clips"), 2)
    Path("clips/clip0.txt").write_text("x" * 510)  # with its space and end token, exactly 512
    Path("clips/clip1.txt").write_text("x" * 511)
    settings = [*SHORT, f"model.pretrained={tiny_wan}", "data.train=clips"]
    assert main(["inspect", *settings]) == 0
    assert "1 caption past the token limit" in capsys.readouterr().out
    train("run", base=settings)
    assert "truncated   1 caption" in capsys.readouterr().out


def test_validation_prompts_without_videos_are_sampled_and_not_scored():
    Path("validation.json").write_text(
        json.dumps({"data": [{"caption": "a bike", "video_path": None}]})
    )
    train("run", "data.val=validation.json", "validation.every=6")
    assert decode("run/videos/step-000006/00-a_bike.mp4").shape == (5, 32, 32, 3)
    assert not any("val/ms_ssim" in row for row in rows("run"))


def test_a_bad_extra_is_noted_beside_its_sample():
    write_clips(Path(), 1), write_clips(Path(), 1, "short", frames=2)
    Path("metadata.csv").write_text("video,prompt,control_video\nclip0.mp4,p,short0.mp4")
    assert main(["inspect", *SMALL, "data.train=metadata.csv"]) == 0
    assert len(Page().videos()) == 1
    assert any("its control is unusable" in text for text in Page().text)
