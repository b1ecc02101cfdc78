"""An estimate and its verdict, for a reader and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from videodit.config.specs import Config
from videodit.core.console import console, counted, print_rows, print_table
from videodit.planning.estimate import GIB, Estimate, estimate
from videodit.planning.remedies import Advice, advise
from videodit.planning.workload import Workload
from videodit.training.preflight import outlines_of

_LABELS = {name: f"validation: {name}" for name in ("sampling", "decoding", "scoring")}


def plan(config: Config, overrides: Sequence[str], gpu_gib: float | None) -> dict[str, Any]:
    """It prints as it goes. `config` is what `overrides` compose to."""
    config, workload = Workload.of(config)
    outlines_of(config)
    found = estimate(config, workload)
    print_rows("Plan", _facts(config, workload, found))
    _print_memory(found)
    summary = _summary(found) | {"bucket": asdict(workload.shape)}
    if gpu_gib is None:
        return summary
    summary["fits"] = found.gpu_bytes() <= gpu_gib * GIB
    verdict = "fits" if summary["fits"] else "does not fit"
    console.print(f"It {verdict} a GPU of {gpu_gib:g} GiB.", style="bold")
    if not summary["fits"]:
        advice = advise(overrides, config, workload, found, round(gpu_gib * GIB))
        fits = advice.estimate.gpu_bytes() <= gpu_gib * GIB
        _print_advice(config, advice, fits)
        changes = {"overrides": advice.overrides, "encode_first": advice.encode_first}
        summary["advice"] = changes | {"fits": fits} | _summary(advice.estimate)
    return summary


def _summary(found: Estimate) -> dict[str, Any]:
    gpu = found.gpu_bytes() if found.on_gpu else None
    return asdict(found) | {"gpu_bytes": gpu, "node_bytes": found.node_bytes()}


def _facts(config: Config, workload: Workload, found: Estimate) -> Iterator[tuple[str, str]]:
    yield "model", config.model.origin()
    for name, sizes in found.roles.items():
        counts = f"{sizes.parameters:,} parameters, of which {sizes.trained:,} train"
        yield name, f"{counts}; {counted(sizes.quantized_layers, 'quantized layer')}"
    devices = counted(
        config.trainer.devices * config.trainer.num_nodes, "GPU" if found.on_gpu else "CPU rank"
    )
    yield (
        "devices",
        f"{devices} in {found.compute_dtype}; {config.strategy.describe(config.mesh_shape)}",
    )
    yield "bucket", f"{workload.shape}, the largest: {counted(found.tokens, 'token')}"
    data = "encoded already"
    if workload.encodes:
        data = "encoded at the start" if workload.kept else "encoded at each step"
    if config.data.train is None and not config.data.synthetic:
        data += ", as the demo's is: add data.train to plan for your own"
    yield "data", data
    batch = counted(config.global_batch_size, "sample")
    yield "step", f"{found.step_flops / 1e12:,.4g} TFLOP for {batch}, without recomputation"
    yield "checkpoint", _gib(found.checkpoint_bytes)


def _print_memory(found: Estimate) -> None:
    header = ["", "tensors on a GPU", "GPU needed", "host, for each node"]
    rows = [
        [
            _LABELS.get(name, name),
            _gib(own.device),
            _gib(found.gpu_bytes(name)),
            _gib(found.node_bytes(name)),
        ]
        for name, own in found.phases.items()
    ]
    rows.insert(0, ["weights and optimizer", _gib(found.at_rest.device), "", ""])
    rows.append(["the run", "", _gib(found.gpu_bytes()), _gib(found.node_bytes())])
    if not found.on_gpu:
        header = ["", "tensors of a rank", "for each node"]
        rows = [[name, tensors, host] for name, tensors, _, host in rows]
    print_table("Peak memory", header, rows)


def _print_advice(config: Config, advice: Advice, fits: bool) -> None:
    rows = [("first", "run `videodit encode`, and train on its tars")] * advice.encode_first
    rows += [("add", " ".join(advice.overrides))] if advice.overrides else []
    needs = f"{_gib(advice.estimate.gpu_bytes())} of each GPU"
    rows.append(("it takes", f"{needs}, and {_gib(advice.estimate.node_bytes())} of each node"))
    if not fits:
        lora = "" if config.tuning.lora else "adapter=lora, "
        rows.append(
            ("try", f"{lora}more trainer.devices, or fewer data.frames or a smaller picture")
        )
    print_rows("This would" if fits else "Nothing that leaves the training the same would", rows)


def _gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.0f} MiB"
