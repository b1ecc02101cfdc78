"""A file of prompts means the same to every command."""

from pathlib import Path

import pytest

from tests.support.sources import captions, open_source
from videodit import UserError
from videodit.inference.prompts import Prompt, read_prompts

FOX = Prompt("ohwx runs", seed=3, frames=9, strength=0.6)


def prompts(text, name="prompts.txt", trigger="ohwx"):
    Path(name).write_bytes(text.encode("cp1252"))
    return read_prompts(Path(name), trigger)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "[trigger] runs --seed 3 --frames 9 --strength 0.6"),
        ("a.md", "```\n# mine\n[trigger] runs --Seed=3 --f 9 --lora-scale 0,6\nTotal: 1\n```"),
        ("a.txt", "[trigger] runs --n blurry, dark --d 3 --s 20 --f 9 --m .6 --style raw"),
        ("a.csv", "Prompt;Seed;Frames;Strength\n[trigger] runs;3;9;0,6\nTotal;3;9;0,6"),
        ("a.json", '[{"prompt": "ohwx runs", "seed": 3, "frame_count": 9, "strength": 0.6}]'),
        ("a.toml", '[prompt]\nseed=3\nf=5\n[[prompt.subset]]\nprompt="ohwx runs"\nf=9\nm=0.6'),
    ],
)
def test_every_form_gives_the_text_and_its_options(name, text):
    assert prompts(text, name) == [FOX]


@pytest.mark.parametrize(
    "text",
    ["a fox --cinematic style at dusk", "a café -- at night", "#sunset glow", "Total eclipse"],
)
def test_ordinary_text_stays_whole(text):
    assert prompts(f"{text}\n{text} --seed 1") == [Prompt(text), Prompt(text, seed=1)]


def test_flags_without_effect_are_named(capsys):
    assert prompts("a fox --sed 3 --n blurry") == [Prompt("a fox")]
    assert "ignored: --n, --sed" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\n[trigger] runs", "line 2: .*add data.trigger=WORD"),
        ("a --seed", "seed is missing"),
        ("a --image gone.png", "gone.png is not found"),
        ("a --h 16000 --w 16000", "lower its height and width"),
        ("a" * 2**21, "line 1, holds 2.0 MiB, over the limit"),
        ("# to do", "has no prompts"),
    ],
    ids=range(6),
)
def test_a_line_that_cannot_be_followed_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        prompts(text, trigger=None)


def test_distillation_trains_on_the_text_alone():
    Path("a.txt").write_text("# mine\n[trigger] runs --seed 3 --h 64")
    assert captions("a.txt", "method=dmd2", "data.trigger=ohwx") == {"line 2": "ohwx runs"}


def test_a_preview_beyond_the_models_positions_is_refused():
    Path("a.txt").write_text("a fox --frames 4201")
    with pytest.raises(UserError, match=r"a\.txt, frames=4201 is beyond"):
        open_source("a.txt", split="val")
