"""YAML as people type it works, or the message names the cause."""

from pathlib import Path

import pytest
import yaml

from videodit import UserError, compose
from videodit.cli.main import main
from videodit.config import targets
from videodit.config.yaml_files import read_yaml
from videodit.distill import stage_overrides

PLAIN = "data:\n  trigger: caf\u00e9\noptim:\n  lr: 1e-4\n"


def write(name, text, encoding="utf-8"):
    file = Path("mine", name)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(text.encode(encoding))
    return file


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((PLAIN, encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        (PLAIN.replace("\n", "\r\n"), "utf-8"),
        (PLAIN.replace("  ", "\t").replace(": ", ":\t"), "utf-8"),
        (PLAIN.replace(" ", "\xa0"), "utf-8"),
        (f"```yaml\n{PLAIN}```\n", "utf-8"),
        ("data.trigger: caf\u00e9\noptim.lr: 0.0001", "utf-8"),
    ],
)
def test_a_file_is_read_however_it_was_saved(text, encoding):
    expected = {"data": {"trigger": "caf\u00e9"}, "optim": {"lr": 1e-4}}
    assert read_yaml(write("a.yaml", text, encoding)) == expected


@pytest.mark.parametrize("text", ["007", "no", "1e3", "1.50", "12:30", "On", "0x1F"])
def test_text_is_kept_as_it_is_spelled(text):
    assert read_yaml(write("a.yaml", f"trigger: {text}\nflip: no"), "data") == {
        "trigger": text,
        "flip": False,
    }


@pytest.mark.parametrize(
    ("name", "top"),
    [("a.yaml", ""), ("a.YAML", "---\n# @package _global_\n"), ("a.yml", "validation:\n")],
)
def test_an_experiment_needs_no_header_and_may_name_a_choice(name, top):
    write(f"experiment/{name}", f"{top}model: ltx2\ndata: {{trigger: 007}}")
    config = compose(["experiment=a"], config_dir="mine")
    assert (config.model.family, config.data.trigger) == ("ltx2", "007")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\ndata:\n  default_caption: scene: a fox", r"line 3.*'single quotes'"),
        ("data:\n  default_caption: [trigger] walks", r"line 2.*'single quotes'"),
        ('data:\n  train: "C:\\data\\clips"', r"line 2.*'single quotes'"),
        ("data:\n    flip: true\n  fps: 8", r"line 3.*indentation"),
        ("data:\n  flip: true\n\tfps: 8", "line 3, is indented by a tab"),
        ("", "holds no settings"),
        ("seed: 1\nseed: 2", r"line 2.*duplicate key seed"),
        ("data: {trigger: \u201cohwx\u201d}", "curly quotes"),
        ("seed:1", "a space after the colon"),
        ("trainer: 5", "`trainer` is a section"),
        ("seed: &a [*a]", "holds itself"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n},*a{n}]\n" for n in range(40)),
            "over",
        ),
    ],
)
def test_a_broken_file_is_refused_with_the_cause(text, message):
    write("experiment/a.yaml", text)
    with pytest.raises(UserError, match=rf"a\.yaml.*{message}"):
        compose(["experiment=a"], config_dir="mine")


def test_variants_and_recipes_are_read_in_the_same_way():
    text = "like: nano\nwhen:\n\tseed=0:\n\t\tvalidation: {guidance: 2, negative_prompt: no}"
    write("model/wan/nano-own.YML", text, "utf-16")
    assert compose(["model.variant=nano-own"], config_dir="mine").validation.negative_prompt == "no"
    recipe = write("recipe.yaml", "```\nall:\n\t- data.trigger=\u00e9\nteacher:\n```", "cp1252")
    assert stage_overrides(str(recipe), [])["dmd2"] == ["data.trigger=\u00e9"]


def test_given_holds_what_the_user_set_and_nothing_from_shipped_files():
    defaults = "defaults: [smoke, _self_, {override /precision: nvfp4_qat}]\n"
    write("experiment/a.yaml", defaults + "optim: {lr: 0.1}\nwhen: {seed=3: {data: {fps: 8}}}")
    write("model/wan/nano-own.yaml", "like: nano\nmodel: {layers: 1}\ntrainer: {max_steps: 7}")
    config = compose(["experiment=a", "model.variant=nano-own", "seed=3"], config_dir="mine")
    assert config.given == {
        *("experiment", "model.variant", "seed"),
        *("precision", "optim.lr", "data.fps", "model.layers"),
    }
    assert (config.choices["precision"], config.choices["task"]) == ("nvfp4_qat", "t2v")
    assert compose(config.overrides) == config
    assert compose(["seed=0"]) == compose()


def test_a_saved_config_gives_the_same_settings_again(capsys):
    first = compose(["model=ltx2", "method=dmd2", "precision=nvfp4_qat", "data.trigger=1e3"])
    write("config.yaml", first.to_yaml())
    assert main(["train", "--config-path", "mine", "--cfg", "job", "seed=5"]) == 0
    assert yaml.safe_load(capsys.readouterr().out) == first.model_dump(mode="json") | {"seed": 5}
    assert main(["train", "--config-path", "mine", "precision=bf16"]) == 2


def test_an_experiment_that_a_user_adds_to_the_shipped_ones_counts_as_given(monkeypatch):
    assert "trainer.max_steps" not in compose(["experiment=smoke"]).given
    listed = targets._listed() - {targets.CONFIG_DIR / "experiment/smoke.yaml"}
    monkeypatch.setattr(targets, "_listed", lambda: listed)
    assert "trainer.max_steps" in compose(["experiment=smoke"]).given


@pytest.mark.ci
def test_the_list_of_shipped_files_is_current():
    files = targets.CONFIG_DIR.rglob("*.yaml")
    assert {file for file in files if not targets.is_shipped(file)} == set(), "add to targets.txt"
