"""An export's model card: what it is, and how to load it."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import yaml

from videodit.assembly import meta_model
from videodit.config.serving import BY_CHECKSUM
from videodit.config.specs import Config
from videodit.core.console import counted
from videodit.export.engines import ENGINE_FORMATS, Served, engine_usage
from videodit.export.workflow import workflow_file, workflow_of
from videodit.files.store import Store
from videodit.models.family import Family, file_for
from videodit.quant.pairing import rounds_activations
from videodit.runs.published import published
from videodit.runs.record import Record
from videodit.runs.side_files import DEFAULT_STEM, branch_file, packed_stem

_LOADING = {
    "diffusers": """\
```python
from diffusers import DiffusionPipeline

pipeline = DiffusionPipeline.from_pretrained("THIS_FOLDER"{absent})
```""",
    "nvfp4": """\
```python
from diffusers import BFLQuantizationConfig, {model}

model = {model}.from_single_file(
    "THIS_FOLDER/transformer/{stem}.safetensors",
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


_TWO_HALVES = """\
**This model has two halves, and each is wrong without the other.** The weights need their low-rank
branch, {files}, which fits no other model. Run it as a LoRA at strength 1, and **never merge it
into packed weights**: a loader that does rounds them again, which loses what calibration won.
videodit loads the branch by itself. For a program that cannot run a LoRA unmerged, quantize without
`--rank`."""

_COMFYUI_BRANCH = """

Put {files} in `models/loras`. Choose {each} *Load LoRA (Bypass, Model Only)* node, which is
`LoraLoaderBypassModelOnly` and listed among the experimental ones, behind the loader of its packed
file, with `strength_model` 1. *Load LoRA* and *LoraLoaderModelOnly* merge, so they are wrong here.
A second bypass node would replace the first."""

_DIFFUSERS_BRANCH = """

Then add the branch, which needs PEFT, and do not call `fuse_lora`:

```python
{lines}
```"""

_WORKFLOW = """

**A workflow.** Drag `{file}` onto ComfyUI's page. It has the loaders, and videodit's sampler,
sigmas and guidance."""

_SPARSE = """\
**This model needs sparse attention:** VSA, with tiles of 4x4x4, at a sparsity of {share:g}.
A program without it runs another model, and may not say so. That includes diffusers and ComfyUI,
and vLLM-Omni has other tiles.
FastVideo's source asks for `FASTVIDEO_ATTENTION_BACKEND=VIDEO_SPARSE_ATTN`, and {share:g} as
`VSA_sparsity`. Only videodit has run this model's attention: use {ours}."""

_PAIRING = """

videodit's own sampler rounds guidance's two passes as a pair, which keeps guidance from multiplying
the error of rounded activations. Other programs round each pass apart, so their guided samples are
further from the dense model's. `videodit sample MODEL validation.paired=false` shows how far."""


def single_file_usage(config: Config, record: Record, stem: str, formats: Collection[str]) -> str:
    """Return how to run the files of a `comfyui` export."""
    family, stem = config.model, packed_stem(stem, bool(record.branches))
    packed = [file_for(stem, family, expert) for expert in family.experts()]
    has_workflow = workflow_of(config, stem, False)
    workflow = _WORKFLOW.format(file=workflow_file(stem)) if has_workflow else ""
    if not record.branches:
        return family.single_file_usage(packed, formats) + workflow
    files = _listed(_branch_files(family, record, stem).values())
    each = "each in its own" if len(record.branches) > 1 else "it in a"
    usage = family.single_file_usage(packed, {*formats, "branch"})
    branch = _COMFYUI_BRANCH.format(files=files, each=each)
    return f"{_TWO_HALVES.format(files=files)}\n\n{usage}{branch}{workflow}"


def branch_rows(family: Family, record: Record, out: Store) -> list[tuple[str, str]]:
    """Return what a command's summary says of the branch of the export `out`, if it has one."""
    is_file = out.name.endswith(".safetensors")
    stem = out.name.removesuffix(".safetensors") if is_file else DEFAULT_STEM
    rows = [("branch", file) for file in _branch_files(family, record, stem).values()]
    how = "above" if is_file else "README.md"
    note = f"the weights are wrong without it: other programs run it as an unmerged LoRA ({how})"
    return [*rows, ("", note)] if rows else []


def _with_branch(loading: str, form: str, family: Family, record: Record) -> str:
    """Return a format's instructions for weights that need their branch."""
    files = _branch_files(family, record, DEFAULT_STEM)
    if form not in ("packed", *ENGINE_FORMATS):
        lines = (
            f'pipeline.{expert}.load_lora_adapter("THIS_FOLDER", weight_name="{file}")'
            for expert, file in files.items()
        )
        loading += _DIFFUSERS_BRANCH.format(lines="\n".join(lines))
    return f"{_TWO_HALVES.format(files=_listed(files.values()))}\n\n{loading}"


def _branch_files(family: Family, record: Record, stem: str) -> dict[str, str]:
    return {expert: branch_file(record.layout, family, expert, stem) for expert in record.branches}


def _listed(files: Iterable[str]) -> str:
    return " and ".join(f"`{file}`" for file in files)


def write_card(
    folder: Path,
    served: Served,
    record: Record,
    absent: Sequence[str] = (),
    usage: str | None = None,
    caveats: Sequence[str] = (),
) -> None:
    """Write the export's `README.md`.

    `absent` are the pipeline's parts that the folder lacks. `usage` replaces the format's own.
    """
    config, form = served.config, served.form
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
    loading = usage or _LOADING.get(form, "").format(
        adapter=first,
        precision=config.precision.target,
        second="".join(f" Add `{f}` with `load_into_transformer_2=True`." for f in others),
        absent="".join(f", {name}=None" for name in absent),
        model=next(iter(record.models.values()))["_class_name"],
        stem=packed_stem(DEFAULT_STEM, bool(record.branches)),
    )
    if form in ENGINE_FORMATS:
        loading = engine_usage(served)
    if record.branches and not usage:
        loading = _with_branch(loading, form, family, record)
    if sparse := family.sparse_attention():
        ours = '`videodit sample THIS_FOLDER --prompt "..." --out video.mp4`'
        if form == "lora":
            ours = f"`--lora THIS_FOLDER`, with `model.sparsity={sparse.share:g}`"
        needs = _SPARSE.format(share=sparse.share, ours=ours)
        loading = f"{needs}\n\n{loading}" if form in ENGINE_FORMATS or record.branches else needs
    if record.packed_layers and sampler.paired and sampler.is_guided:
        experts = (meta_model(family, config.precision, expert)[0] for expert in record.models)
        loading += _PAIRING if any(map(rounds_activations, experts)) else ""
    if any(record.folds.values()):
        loading += (
            "\n\nCalibration has changed its layers' channels, so other programs cannot run a LoRA "
            "of the dense model on it. videodit can, by the `.folds` beside the weights."
        )
    if sampler.sigmas and record.layout == "diffusers":
        loading += _OWN_STEPS.format(sigmas=list(sampler.sigmas[: sampler.steps]), n=sampler.steps)
    if absent and form == "diffusers":
        loading += "\n\nIt lacks the parts that are given as `None`: pass your own in their place."
    elif absent:
        loading += f"\n\nIt lacks {', '.join(absent)}: export it again with the model's encoders."
    if note := family.usage_note():
        loading += f"\n\n{note}"
    if form == "diffusers" and served.model and not (absent or record.branches):
        loading += f"\n\n## Serving engines\n\n{engine_usage(served)}"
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
