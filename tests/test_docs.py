import re
import shlex
from pathlib import Path

import pytest
from diffusers import DiffusionPipeline
from lightning.pytorch import Trainer

from tests.support.runs import QAT, ROOT, SHORT, series, train
from tests.support.videos import write_clips
from tools import config_reference
from videodit.cli.main import main, parse

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TEXT = "\n".join(page.read_text() for page in PAGES)
TAKE_A_CONFIG = ("train", "plan", "inspect", "encode", "statistics")


def commands(text):
    """The arguments of each `videodit` command in the shell blocks."""
    shell = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    lines = shell.replace("python train.py", "videodit train").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("videodit ")]


@pytest.mark.parametrize("words", commands(TEXT), ids=" ".join)
def test_the_docs_commands_parse_and_compose(words):
    options = parse(words)
    if words[0] == "distill":
        assert main([*words, "--cfg=job"]) == 0
    elif words[0] in TAKE_A_CONFIG and "--config-dir" not in words:
        sweeps = ["-m"] * ("-m" in words)
        assert main(["train", *sweeps, *options.overrides, "--cfg=job"]) == 0


@pytest.mark.ci
def test_the_docs_python_runs(tiny_wan):
    train("RUN", *QAT, f"model.pretrained={tiny_wan}", "trainer.max_steps=1", base=SHORT)
    assert main(["export", "RUN", "packed", "--format=nvfp4", "--calibration-passes=1"]) == 0
    blocks = re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL)
    assert blocks
    for block in blocks:
        exec(block, {})


@pytest.mark.ci
def test_the_fine_tuning_page_runs_from_top_to_bottom(tiny_wan, no_dinov2):
    write_clips(Path("clips"), 3)
    small = [*SHORT, f"model.pretrained={tiny_wan}", "data.global_batch_size=2", "adapter.rank=2"]
    for words in commands((ROOT / "docs/finetuning.md").read_text()):
        if words[0] in TAKE_A_CONFIG:
            left_out = {"plan": "trainer.accelerator", "train": "?"}.get(words[0], "adapter")
            words += [text for text in small if not text.startswith(left_out)]
            words += ["trainer.max_steps=8"] * ("trainer.devices=2" in words)
        if words[0] == "quantize":
            words += ["--effort=quick", "--samples=2", "--seeds=1", "validation.steps=8"]
        assert main(words) == 0, words
    assert list(series("runs/lora")) == list(range(1, 9))
    assert DiffusionPipeline.from_pretrained("runs/lora/export").transformer is not None
    assert Path("fox.mp4").is_file()


@pytest.mark.ci
def test_the_configuration_reference_is_current():
    assert config_reference.PAGE.read_text() == config_reference.render(), "run `make docs`"


def test_the_keys_that_the_docs_name_exist():
    keys = set(re.findall(r"^\| `([\w.]+)`", config_reference.PAGE.read_text(), re.MULTILINE))
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    named = set(re.findall(rf"`((?:{sections})\.[\w.]+)[`=]", TEXT))
    named = {
        key for key in named if not key.endswith((".json", ".yaml", ".safetensors", "_", "NAME"))
    }
    trainer = Trainer(logger=False, accelerator="cpu")  # whose attributes the docs name too
    named -= {
        key for key in named - keys if re.match(rf"trainer\.({'|'.join(dir(trainer))})\b", key)
    }
    unknown = [
        name
        for name in named
        if not any(f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.") for key in keys)
    ]
    assert unknown == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
