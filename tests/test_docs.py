import re
import shlex

import pytest

from tests.support.runs import ROOT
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
    blocks = re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL)
    assert blocks
    for block in blocks:
        exec(re.sub(r'RUN/export|Wan-AI/[^"]+', str(tiny_wan), block), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
