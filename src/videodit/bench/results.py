"""A suite's result, as it is printed and as it goes into JSON."""

from typing import Any

import torch

from videodit.bench.timing import Timings
from videodit.core.console import console, print_table
from videodit.core.device import Compute

Result = dict[str, Any]


def result(
    suite: str, title: str, compute: Compute, steps: Timings, targets: list[Result], **more: Any
) -> Result:
    where = {"device": compute.device_name, "compute_dtype": compute.dtype_name}
    described = {"suite": suite, "title": title, **where, "torch": torch.__version__}
    return described | more | {"steps": steps, "targets": targets}


def at_most(measure: str, value: float, limit: float) -> Result:
    """Return the verdict on a measure that should not exceed `limit`."""
    return {"measure": measure, "value": value, "at_most": limit, "met": value <= limit}


def at_least(measure: str, value: float, limit: float) -> Result:
    """Return the verdict on a measure that should reach `limit`."""
    return {"measure": measure, "value": value, "at_least": limit, "met": value >= limit}


def print_result(found: Result) -> None:
    baseline, first = next(iter(found["steps"].items()))
    header = ["", "ms", f"over {baseline}", "quartiles"]
    if "bytes" in first:
        header += ["peak MiB", f"over {baseline}"]
    if "mfu" in first:
        header.append("MFU")
    rows = []
    for name, step in found["steps"].items():
        row = [name, f"{1000 * step['seconds']:,.1f}", f"{step['ratio']:.2f}x"]
        row.append(f"{step['low']:.2f} to {step['high']:.2f}")
        if "bytes" in first:
            row += [f"{step['bytes'] / 2**20:,.0f}", f"{step['bytes'] / first['bytes']:.2f}x"]
        if "mfu" in first:
            row.append(f"{step['mfu']:.1%}")
        rows.append(row)
    print_table("{title}; {compute_dtype} on {device}".format(**found), header, rows)
    for target in found["targets"]:
        bound = "at_most" if "at_most" in target else "at_least"
        wanted = f"{bound.replace('_', ' ')} {target[bound]:g}"
        verdict = "met" if target["met"] else "MISSED"
        console.print(f"  {verdict}: {target['measure']} is {target['value']:.3f}, for {wanted}")
    for note in found.get("notes", ()):
        console.print(f"  {note}")
