"""An export's model card: what it is, and how to load it."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from videodit.config.specs import Config
from videodit.core.console import counted
from videodit.runs.record import Record

_LOADING = {
    "diffusers": """\
```python
from diffusers import DiffusionPipeline

pipeline = DiffusionPipeline.from_pretrained("THIS_FOLDER"{absent})
```""",
    "modelopt": """\
```python
from diffusers import BFLQuantizationConfig, {model}

model = {model}.from_single_file(
    "THIS_FOLDER/transformer/model.safetensors",
    config="THIS_FOLDER/transformer",
    quantization_config=BFLQuantizationConfig(),
)
```""",
    "comfyui": "Put the safetensors in ComfyUI's `models/diffusion_models`.",
    "lora": "`adapter*` is for diffusers' `load_lora_weights`, and `comfyui*` for ComfyUI.",
}

_OWN_STEPS = """

It has steps of its own, for which a scheduler's config has no place:

```python
schedule = pipeline.scheduler.set_timesteps
pipeline.scheduler.set_timesteps = lambda *_, sigmas=None, **options: schedule(
    {n}, sigmas={sigmas}, **options
)
```

Then call it with `num_inference_steps={n}`, and with the guidance above as `guidance_scale`."""


def write_card(folder: Path, config: Config, record: Record, absent: Sequence[str] = ()) -> None:
    """Write the export's `README.md`. `absent` are the pipeline's parts that the folder lacks."""
    family, sampler = config.model, config.validation
    base = None if Path(family.pretrained or "/").is_absolute() else family.pretrained
    header: dict[str, object] = {
        "library_name": "diffusers",
        "tags": ["videodit", config.precision.label],
    }
    if base:
        header["base_model"] = "/".join(base.split("/")[:2])
    layers = counted(sum(map(len, record.quantized_layers.values())), "quantized layer")
    after = ", quantized after training" if record.post_training else ""
    if record.calibration:
        after = ", calibrated" if record.post_training else ", calibrated and then trained"
    facts = {
        "model": f"{family.family} {family.variant}",
        "task": config.task.label,
        "precision": f"{config.precision.label}, {layers}{after}",
        "steps": record.step,
        "clip": str(config.data.shape),
        "sampling": sampler.model_dump(mode="json", include=_SAMPLING, exclude_none=True),
        "validation": {key: v for key, v in record.scores.items() if key in _SCORES},
    }
    loading = _LOADING[record.layout].format(
        absent="".join(f", {name}=None" for name in absent),
        model=next(iter(record.models.values()))["_class_name"],
    )
    if sampler.sigmas and record.layout == "diffusers":
        loading += _OWN_STEPS.format(sigmas=list(sampler.sigmas[: sampler.steps]), n=sampler.steps)
    if absent:
        loading += "\n\nIt lacks the parts that are given as `None`: pass your own in their place."
    terms = ""
    if not family.starts_random():
        terms = "\nThe licence of the model that it was trained from applies.\n"
    text = (
        f"---\n{yaml.safe_dump(header)}---\n\n# A model trained with videodit\n\n"
        f"```yaml\n{yaml.safe_dump(facts, sort_keys=False)}```\n\n{loading}\n\n"
        f"`videodit.json` has the run's whole config.\n{terms}"
    )
    (folder / "README.md").write_text(text, encoding="utf-8")


_SAMPLING = {"solver", "steps", "sigmas", "shift", "guidance", "guidance_2", "audio_guidance"}
_SCORES = ("val/ms_ssim", "val/loss", "val/fid", "val/fd_dinov2")
