"""`videodit quantize` from start to end: the calibrated export, its report, and what is printed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from videodit.core.console import counted, print_rows
from videodit.evaluation.report import print_report, write_quantization_report
from videodit.files.store import Store
from videodit.ptq.quantize import QuantizeOptions, quantize, report_folder
from videodit.runs.saved import SavedModel


def quantize_with_report(
    saved: SavedModel, out: Store, options: QuantizeOptions, seeds: int
) -> None:
    """Write `out`, with a report over this many seeds of the sampler, or with none for 0."""
    summary: dict[str, Any] = {}

    def report(
        dense: SavedModel, packed: SavedModel, folder: Path, prompts: Sequence[str], offload: bool
    ) -> None:
        summary.update(
            write_quantization_report(
                dense,
                packed,
                folder,
                prompts=prompts,
                seeds=seeds,
                accelerator=options.accelerator,
                adapters=options.adapters,
                offload=offload,
            )
        )

    record = quantize(saved, out, options, report if seeds else None)
    facts, precision = record.calibration, record.config["precision"]
    rows = [("from", saved.describe()), ("calibrated", f"on {facts['samples']} of its own samples")]
    for expert, found in facts["experts"].items():
        errors = (
            f"{name} {'not finite' if error is None else f'{error:.3g}'}"
            for name, error in found["guided_error"].items()
        )
        rows.append((expert, f"relative squared error on held-out steps: {', '.join(errors)}"))
        if found["exported"] == "rounded":
            rows.append(
                ("", "calibration did not help, so its weights are only rounded to nearest")
            )
    layers = f"{counted(record.packed_layers, 'layer')} packed, and read back equal"
    rows.append(("format", f"{options.to}, {layers}"))
    if options.size:
        rows += [(key, precision[key]) for key in ("fp8_layers", "exclude") if precision.get(key)]
    print_rows("Quantized", [*rows, ("export", str(out))])
    if summary:
        print_report(summary, report_folder(out))
