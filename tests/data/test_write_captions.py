from pathlib import Path

import pytest

from tests.support.runs import contents, listing, train
from tests.support.videos import numbered, numbers, write_clips, write_image, write_video
from videodit.cli.main import main
from videodit.data.write_captions import tidy
from videodit.models.vision_language import VisionLanguageModel


def caption(judge, *words):
    return main(["caption", "clips", f"--model={judge}", *words])


@pytest.fixture
def asked(monkeypatch):
    """What the model is shown and asked. It answers with the number of the call."""
    calls = []

    def answer(self, frames, question):
        calls.append((frames, question))
        return f"The video shows clip {len(calls)}."

    monkeypatch.setattr(VisionLanguageModel, "answer", answer)
    return calls


def test_it_captions_only_what_lacks_one_and_the_folder_then_trains(tiny_judge, asked, capsys):
    clips = write_clips(Path("clips"), 4)
    (clips / "clip1.txt").write_text("\n")
    (clips / "clip2.txt").unlink()
    (clips / "clip3.txt").rename(clips / "clip3.caption")
    (clips / "clip2.mp4").rename(clips / "video.mp4")  # video.txt is also the name of a list
    write_image(clips / "twin.png")
    write_image(clips / "twin.jpg")
    write_image(clips / "clip0_mask.png")
    (clips / "broken.mp4").write_text("no video")
    before = {name: (clips / name).read_bytes() for name in ("clip0.txt", "clip3.caption")}
    assert caption(tiny_judge) == 0
    assert "4 captions written, 2 had one, 1 skipped" in capsys.readouterr().out
    texts = {name for name in listing(clips) if name.endswith(".txt")}
    assert texts == {"clip0.txt", "clip1.txt", "twin.jpg.txt", "twin.png.txt", "video.txt"}
    assert before == {name: (clips / name).read_bytes() for name in before}
    assert (clips / "clip1.txt").read_text() == "Clip 1.\n"

    (clips / "broken.mp4").unlink()
    written = contents(clips)
    assert caption("not/needed") == 0 and contents(clips) == written
    assert train("run", "data.train=clips", "data.buckets.auto=true").step == 6


def test_it_sees_all_of_a_long_clip_and_asks_the_users_question(tiny_judge, asked):
    Path("clips").mkdir()
    write_video(Path("clips/a.mp4"), [numbered(number) for number in range(96)], fps=16)
    assert caption(tiny_judge, "--question=What is it?") == 0
    ((frames, question),) = asked
    assert (numbers(frames), question) == ([8, 24, 40, 56, 72, 88], "What is it?")


def test_it_goes_on_where_it_was_interrupted(tiny_judge, asked, monkeypatch):
    for text in write_clips(Path("clips"), 3).glob("*.txt"):
        text.unlink()
    with monkeypatch.context() as patch:
        answers = iter(["First."])

        def answer(*_):
            if text := next(answers, None):
                return text
            raise KeyboardInterrupt

        patch.setattr(VisionLanguageModel, "answer", answer)
        assert caption(tiny_judge) == 130
    assert caption(tiny_judge) == 0
    found = [Path(f"clips/clip{number}.txt").read_text() for number in range(3)]
    assert found == ["First.\n", "Clip 1.\n", "Clip 2.\n"]


def test_a_model_in_qwens_layout_writes_one_line(tiny_judge):
    Path("clips").mkdir()
    write_image(Path("clips/a.png"))
    assert caption(tiny_judge) == 0
    assert Path("clips/a.txt").read_text().count("\n") == 1


def test_a_wrong_folder_is_refused(capsys):
    assert caption("a/b") == 2 and "check the path" in capsys.readouterr().err
    Path("clips").mkdir()
    assert caption("a/b") == 2 and "holds no videos or pictures" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (" The video shows a fox.\n\nIt runs. Then it", "A fox. It runs."),
        ("a\0fox", "A fox"),
        ("In this image, a 3.5 m boat", "A 3.5 m boat"),
        ('A sign reads "Stop." The', 'A sign reads "Stop."'),
        ("The video camera turns.", "The video camera turns."),
    ],
)
def test_an_answer_becomes_a_prompt(answer, expected):
    assert tidy(answer) == expected
