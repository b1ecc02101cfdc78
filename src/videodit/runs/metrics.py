"""Reading a run's `metrics.jsonl`."""

import json
from typing import Any


def parse_rows(text: bytes | None) -> list[dict[str, Any]]:
    """Parse the rows, leaving out a line that a kill cut short."""
    rows = []
    for line in (text or b"").splitlines():
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return rows


def latest_values(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: value for row in rows for key, value in row.items()}
