import json
import os
import sys
from pathlib import Path

import pytest

from tests.support.runs import ROOT

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def test_there_are_five_and_they_hold_no_outputs():
    cells = [cell for file in NOTEBOOKS for cell in json.loads(file.read_bytes())["cells"]]
    assert len(NOTEBOOKS) == 5
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


@pytest.mark.ci
@pytest.mark.parametrize("file", NOTEBOOKS, ids=lambda file: file.stem)
def test_it_runs_with_each_cell_twice_and_shows_videos_and_curves(file, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    monkeypatch.setenv("IPYTHONDIR", str(Path("ipython").absolute()))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(file, 4)
    cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    # The one that interrupts a run would, the second time, resume it and train to the end.
    twice = [source for cell in cells for source in [cell] * (1 if "SIGINT" in cell else 2)]
    notebook.cells = list(map(nbformat.v4.new_code_cell, twice))
    NotebookClient(notebook, timeout=900).execute()
    nbformat.write(notebook, file.name)

    outputs = [output for cell in notebook.cells for output in cell.outputs]
    pages = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    printed = "".join(output.get("text", "") for output in outputs)
    assert "<video" in pages and "<polyline" in pages
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert "\x1b[" not in printed
    assert ("resuming from step 170" in printed) == file.stem.startswith("1")
