"""An export's model card: what it is, and how to load it."""

from collections.abc import Collection, Sequence
from pathlib import Path

import yaml

from videodit.config.serving import BY_CHECKSUM
from videodit.config.specs import Config
from videodit.core.console import counted
from videodit.models.family import Family, file_for
from videodit.runs.published import published
from videodit.runs.record import Record

_LOADING = {
    "diffusers": """\
```python
from diffusers import DiffusionPipeline

pipeline = DiffusionPipeline.from_pretrained("THIS_FOLDER"{absent})
```""",
    "modelopt": """\
Each engine takes this folder as the whole model. NVFP4 needs a Blackwell GPU, and FP8 Ada or later.

```sh
vllm serve THIS_FOLDER --omni  # vLLM-Omni
sglang generate --model-path THIS_FOLDER --prompt "..." --save-output
trtllm-serve THIS_FOLDER --visual_gen_args SETTINGS.yml  # TensorRT-LLM
```

`SETTINGS.yml` is the model's file in TensorRT-LLM's `examples/visual_gen/serve/configs`.""",
    "nvfp4": """\
```python
from diffusers import BFLQuantizationConfig, {model}

model = {model}.from_single_file(
    "THIS_FOLDER/transformer/model.safetensors",
    config="THIS_FOLDER/transformer",
    quantization_config=BFLQuantizationConfig(),
)
```

Give that to the base model's pipeline as its `transformer`, and likewise any `transformer_2`.""",
    "packed": """\
Only videodit reads this format, and it needs the class of the precision.

```sh
videodit sample THIS_FOLDER precision._target_={precision} --prompt "..." --out video.mp4
```""",
    "lora": """\
**diffusers.** `pipeline.load_lora_weights("THIS_FOLDER", weight_name="{adapter}")`, on the base
model's pipeline.{second}

**ComfyUI.** Put the `comfyui*.safetensors` in `models/loras`, and choose one in a
*LoraLoaderModelOnly* node behind the base model's loader. Each program reads only its own file.""",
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


def single_file_usage(family: Family, stem: str, formats: Collection[str]) -> str:
    """Return how to run the files of a `comfyui` export."""
    return family.single_file_usage([file_for(stem, family, e) for e in family.experts()], formats)


def write_card(
    folder: Path,
    config: Config,
    record: Record,
    form: str,
    absent: Sequence[str] = (),
    usage: str | None = None,
    caveats: Sequence[str] = (),
) -> None:
    """Write the export's `README.md`.

    `absent` are the pipeline's parts that the folder lacks. `usage` replaces the format's own.
    """
    family, sampler = config.model, config.validation
    public = published(record)
    base = public.config["model"]["pretrained"]
    header: dict[str, object] = {
        "library_name": "diffusers",
        "tags": ["videodit", config.precision.label],
    }
    if base and not base.startswith(BY_CHECKSUM) and not (form == "lora" and record.base_ids):
        header["base_model"] = "/".join(base.split("/")[:2])
    layers = counted(sum(map(len, record.quantized_layers.values())), "quantized layer")
    after = ", quantized after training" if record.post_training else ""
    if record.is_calibrated:
        after = ", calibrated" if record.post_training else ", calibrated and then trained"
    facts = {
        "model": f"{family.family} {family.variant}",
        "base": base,
        "trigger": config.data.trigger,
        "task": config.task.label,
        "precision": f"{config.precision.label}, {layers}{after}",
        "steps": record.step,
        "clip": str(config.data.shape),
        "sampling": sampler.model_dump(mode="json", include=_SAMPLING, exclude_none=True),
        "validation": public.scores,
    }
    first, *others = [file_for("adapter", family, expert) for expert in family.experts()]
    loading = usage or _LOADING[form].format(
        adapter=first,
        precision=config.precision.target,
        second="".join(f" Add `{f}` with `load_into_transformer_2=True`." for f in others),
        absent="".join(f", {name}=None" for name in absent),
        model=next(iter(record.models.values()))["_class_name"],
    )
    if sampler.sigmas and record.layout == "diffusers":
        loading += _OWN_STEPS.format(sigmas=list(sampler.sigmas[: sampler.steps]), n=sampler.steps)
    if absent and form == "diffusers":
        loading += "\n\nIt lacks the parts that are given as `None`: pass your own in their place."
    elif absent:
        loading += f"\n\nIt lacks {', '.join(absent)}: export it again with the model's encoders."
    if note := family.usage_note():
        loading += f"\n\n{note}"
    loading += "".join(f"\n\nNote: {caveat}." for caveat in caveats)
    stated, terms = {key: value for key, value in facts.items() if value is not None}, ""
    if not family.starts_random():
        terms = "\nThe licence of the model that it was trained from applies.\n"
    text = (
        f"---\n{yaml.safe_dump(header)}---\n\n# A model trained with videodit\n\n"
        f"```yaml\n{yaml.safe_dump(stated, sort_keys=False)}```\n\n{loading}\n\n"
        f"`videodit.json` has the settings with which videodit samples it.\n{terms}"
    )
    (folder / "README.md").write_text(text, encoding="utf-8")


_SAMPLING = {
    "solver", "steps", "sigmas", "shift", "guidance", "guidance_2", "audio_guidance",
    "negative_prompt",
}  # fmt: skip
