import re
import shlex
from collections import Counter
from pathlib import Path

import pytest
from diffusers import DiffusionPipeline
from lightning.pytorch import Trainer

import videodit
from tests.support.runs import QAT, ROOT, SHORT, listing, train
from tests.support.videos import write_phone_folder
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
def test_the_fine_tuning_page_runs_from_top_to_bottom_and_uses_every_file(
    tiny_wan, tiny_judge, no_dinov2
):
    phone = write_phone_folder(Path("phone"), seconds=(2, 3, 60))
    page = (ROOT / "docs/finetuning.md").read_text().replace("step-000250", "step-000002")
    Path("prompts.txt").write_text(
        re.findall(r"```text\n(.*?)```", page, re.DOTALL)[0]
        .replace("832", "48")
        .replace("480", "32")
    )
    small = [text for text in SHORT if not text.startswith(("validation.every", "trainer.acc"))]
    small += [f"model.pretrained={tiny_wan}", "data.frames=81", "data.width=48", "adapter.rank=2"]
    for words in commands(page):
        if words[0] in TAKE_A_CONFIG:
            words += small
        if words[0] == "caption":
            words += [f"--model={tiny_judge}"]
        if words[0] == "train":
            found = videodit.samples(videodit.compose(words[1:]))
            words += ["trainer.accelerator=cpu", "validation.loss_clips=1"]
        if words[0] == "quantize":
            words += ["--effort=quick", "--samples=2", "--seeds=1", "validation.steps=8"]
            words += ["data.frames=5"]
        assert main(words) == 0, words
    shapes = Counter((clip.name, *clip.pixels.shape[:3]) for clip in found)
    assert shapes == {
        ("IMG_0001.MOV", 29, 48, 32): 1, ("IMG_0002.MOV", 45, 32, 48): 1,
        ("VID_0003.mp4", 81, 32, 48): 11, ("VID_0003.mp4", 69, 32, 48): 1,
        ("IMG_0004.HEIC", 1, 48, 32): 1, ("IMG_0005.JPG", 1, 48, 32): 1,
    }  # fmt: skip
    names = {name for name, *_ in shapes}
    assert names | {f"{Path(name).stem}.txt" for name in names} == set(listing(phone))
    assert not found.skips() and all(clip.caption.startswith("ohwx, ") for clip in found)
    assert len(listing("runs/ohwx/videos/step-000006")) == 3
    assert DiffusionPipeline.from_pretrained("runs/ohwx/export").transformer is not None
    assert {"ohwx.safetensors", "fp4.safetensors", "ride.mp4"} <= set(listing("."))


@pytest.mark.ci
def test_the_configuration_reference_is_current():
    assert config_reference.PAGE.read_text() == config_reference.render(), "run `make docs`"


def test_the_keys_that_the_docs_name_exist():
    keys = set(re.findall(r"^\| `([\w.]+)`", config_reference.PAGE.read_text(), re.MULTILINE))
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    named = set(re.findall(rf"`((?:{sections})\.[\w.]+)[`=]", TEXT))
    endings = (".json", ".yaml", ".safetensors", ".folds", ".py", "_", "NAME")
    named = {key for key in named if not key.endswith(endings)}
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
