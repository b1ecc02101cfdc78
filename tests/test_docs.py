import re
import shlex

import pytest

from tests.support.runs import QAT, ROOT, SHORT, train
from videodit.cli.main import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TEXT = "\n".join(page.read_text() for page in PAGES)


@pytest.mark.parametrize(
    "command",
    re.findall(r"^(?:python train\.py|videodit inspect|videodit encode) (.*)$", TEXT, re.MULTILINE),
)
def test_the_docs_commands_compose(command):
    command = command.partition("--")[0]
    assert main(["train", *shlex.split(command, comments=True), "--cfg", "job"]) == 0


def test_the_docs_python_runs(tiny_wan):
    train("RUN", *QAT, f"model.pretrained={tiny_wan}", "trainer.max_steps=1", base=SHORT)
    assert main(["export", "RUN", "packed", "--format=nvfp4", "--calibration-passes=1"]) == 0
    blocks = re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL)
    assert blocks
    for block in blocks:
        exec(block, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
