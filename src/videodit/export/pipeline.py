"""What makes a folder of transformers a pipeline that diffusers' `from_pretrained` opens."""

import json
import math
from importlib.metadata import version
from pathlib import Path
from typing import Any

from videodit.core.flow import shift_for
from videodit.models.family import Family
from videodit.sampling.sampler import Sampler

INDEX = "model_index.json"


def write_index(folder: Path, family: Family, task: str, sampler: Sampler) -> list[str]:
    """And the scheduler. A part with no folder is listed as absent, and the result names those."""
    _write(folder / "scheduler" / "scheduler_config.json", scheduler := _scheduler(sampler))
    index = family.pipeline_index(task) | {"scheduler": ("diffusers", scheduler["_class_name"])}
    absent = [n for n, v in index.items() if isinstance(v, tuple) and not (folder / n).is_dir()]
    _write(folder / INDEX, index | dict.fromkeys(absent, (None, None)))
    return absent


def _scheduler(sampler: Sampler) -> dict[str, Any]:
    settings: dict[str, Any] = {"_class_name": "FlowMatchEulerDiscreteScheduler"}
    shift_key = "shift"
    if sampler.solver == "unipc":
        flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
        settings, shift_key = {"_class_name": "UniPCMultistepScheduler"} | flow, "flow_shift"
    if sampler.solver == "renoise":
        settings["stochastic_sampling"] = True
    settings["shift_terminal"] = sampler.last_sigma
    if sampler.shift != "tokens":
        return settings | {shift_key: sampler.shift}
    for end, tokens in [("base", 1024), ("max", 4096)]:
        shift = round(math.log(shift_for("tokens", tokens)), 9)
        settings |= {f"{end}_image_seq_len": tokens, f"{end}_shift": shift}
    return settings | {"use_dynamic_shifting": True}


def _write(path: Path, settings: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    stamped = {"_diffusers_version": version("diffusers")} | settings
    path.write_text(json.dumps(stamped, indent=2) + "\n", encoding="utf-8")
