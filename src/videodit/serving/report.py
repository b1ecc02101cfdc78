"""A comparison's folder, and its table in the terminal."""

import json
from pathlib import Path
from typing import Any

from videodit.core.console import console, print_table, warn
from videodit.core.device import Accelerator
from videodit.core.storage import atomic
from videodit.serving.comparison import compare
from videodit.serving.report_page import render, scope, score_rows
from videodit.serving.saved import Saved

SUMMARY, PAGE = "report.json", "report.html"


def write_report(
    dense: Saved, qat: Saved, out: Path, seeds: int, accelerator: Accelerator, **more: Any
) -> dict[str, Any]:
    """It replaces `out`. The result, with `more` in it, is what `report.json` holds."""
    with atomic(out) as folder:
        found = compare(dense, qat, folder, seeds, accelerator)
        found.summary |= more
        folder.mkdir(exist_ok=True)
        (folder / SUMMARY).write_text(json.dumps(found.summary, indent=2), encoding="utf-8")
        (folder / PAGE).write_text(render(found), encoding="utf-8")
    return found.summary


def print_report(summary: dict[str, Any], out: Path) -> None:
    header, *rows = score_rows(summary)
    print_table(summary["verdict"], header, rows)
    console.print(scope(summary))
    for text in summary["warnings"]:
        warn(text)
    console.print(f"Open {out / PAGE}")
