"""Text and lists on the command line mean what they say."""

import re
import subprocess
import sys

import pytest

from videodit import UserError, compose, train
from videodit.config.overrides import parse_values, quote_text
from videodit.core.spec import listed_in
from videodit.sweeps.parse import combinations

TEXTS = [
    "1e3", "007", "1.50", "no", "true", "inf", "1_000", "zo\u00eb", "<sks>", "a man, walking",
    "a woman's face", "[trigger] walks", "[trigger]", '"a" and "b"', "x=1: {y}", "50% (off)",
]  # fmt: skip


@pytest.mark.parametrize(
    "key",
    [
        *("data.trigger", "data.default_caption", "validation.negative_prompt", "logger.name"),
        *("method.negative_prompt", "+roles.teacher.model.revision", "init_from"),
    ],
)
def test_text_arrives_as_it_was_typed(key):
    assert [parse_values([f"{key}={text}"])[key.lstrip("+")] for text in TEXTS] == TEXTS


def test_a_composed_config_has_the_trigger_and_caption_as_typed():
    data = compose(["data.trigger=1e3", "data.default_caption=it's ${5}, [trigger]"]).data
    assert (data.trigger, data.default_caption) == ("1e3", "it's ${5}, [trigger]")


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("method.preservation_prompts=[a woman's face, 007]", ["a woman's face", "007"]),
        ("method.preservation_prompts=['a, b',\"\",c]", ["a, b", "", "c"]),
        ("data.train=[a-{0,1}.tar, b c.mp4]", ["a-{0,1}.tar", "b c.mp4"]),
        ("data.train=[old]/take[1]", "[old]/take[1]"),
        ("adapter.merge=[]", []),
        ("adapter.merge={path: a b, expert: low_noise}", [{"path": "a b", "expert": "low_noise"}]),
        ("adapter.merge=[a,{path:b,expert:null}]", ["a", {"path": "b", "expert": None}]),
        ("adapter.targets=to_[qk]", "to_[qk]"),
        (r"optim.freeze=[blocks\.[0-3], ffn]", [r"blocks\.[0-3]", "ffn"]),
        ("data.buckets.sizes=[[32,64]]", [[32, 64]]),
        ("optim.lr=1e-3", 0.001),
    ],
)
def test_a_list_is_read_by_the_type_of_its_key(override, expected):
    assert list(parse_values([override]).values()) == [expected]
    assert quote_text(quote_text(override)) == quote_text(override)


def test_a_list_of_layers_matches_whole_parts_of_names():
    pattern = compose(
        ["adapter=lora", "adapter.targets=[to_q,to_out.0,k,blocks.1]"]
    ).adapter.targets
    names = ["blocks.0.to_q", "blocks.0.to_out.0", "blocks.1.ffn", "blocks.10.ffn", "blocks.0.to_k"]
    assert [name for name in names if re.search(pattern, name)] == names[:3]
    assert len(listed_in(pattern)) == 4


def test_a_listed_layer_that_does_not_exist_is_refused():
    small = ["experiment=smoke", "data=synthetic", "validation.every=0", "model.layers=1"]
    with pytest.raises(UserError, match=r"to_kk.* matches nothing"):
        train(compose([*small, "adapter=lora", "adapter.targets=[to_q,to_kk]"]))


@pytest.mark.parametrize(
    ("override", "runs"),
    [
        ("model.variant=nano,nano-ti2v", 2),
        ("precision.layers=ffn,all", 2),
        ("adapter.targets=[to_q],[to_q,to_k]", 2),
        ("data.trigger=choice(a,b)", 2),
        ("data.default_caption=a fox, running", 1),
    ],
)
def test_commas_sweep_over_names_and_not_inside_text(override, runs):
    assert len(combinations([override])) == runs


@pytest.mark.parametrize(
    "overrides",
    [
        "seed=range(1000000000000)",
        "seed=shuffle(range(1000000000000))",
        "seed=range(300) validation.seed=range(300) trainer.max_steps=range(1,300)",
    ],
)
def test_a_sweep_of_too_many_runs_is_refused(overrides):
    with pytest.raises(UserError, match="over 10,000 runs"):
        combinations(overrides.split())


def test_a_mistake_beside_ordinary_text_is_found_without_torch():
    script = (
        "import sys, videodit\n"
        "try: videodit.compose(['data.trigger=1e3', 'model.variant=t2v-1.3b', 'data.frames=16'])\n"
        "except videodit.UserError: sys.exit(3 + ('torch' in sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 3
