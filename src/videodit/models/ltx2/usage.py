"""The part of a model card that says how ComfyUI and Lightricks' pipelines run an LTX-2 file."""

import shlex
from collections.abc import Collection
from pathlib import PurePosixPath

from videodit.models.ltx2 import released

_QUANTIZATION = {"nvfp4": "nvfp4-prequant", "float8_e4m3fn": "fp8-scaled-mm"}
VIDEO_ONLY = """\
**It was trained on video alone,** with the audio branch cut off, and makes no sound. Other programs
join the two branches, and then sample something else. This cuts them apart in diffusers:

```python
pipeline.transformer.register_forward_pre_hook(
    lambda _, args, kwargs: (args, kwargs | {"isolate_modalities": True}), with_kwargs=True
)
```"""
_WHOLE = """\
**ComfyUI.** Put `{file}` in `models/checkpoints`, and choose it in all of *Load Checkpoint*,
*Load LTXV Audio VAE* and *LTXV Audio Text Encoder Loader*. The last also takes Gemma 3 12B, such as
`gemma_3_12B_it_fp4_mixed.safetensors`, from `models/text_encoders`."""
_SPLIT = """\
**ComfyUI.** Put `{file}` in `models/diffusion_models`, and choose it in *Load Diffusion Model*, in
place of the transformer of an LTX-2.5 workflow. These files of `{hub}` go under `models/` too:

{others}"""
_PIPELINE = """

**Lightricks' pipelines.** {needs}

```sh
python -m ltx_pipelines.{module} {paths}{more} --prompt "..." --output-path out.mp4
```"""


def usage(version: str, file: str, formats: Collection[str], variant: str) -> str:
    """Return the Markdown for a file of this version, whose layers have ComfyUI's `formats`."""
    is_distilled, others = variant.endswith("distilled"), released.SPLIT_PARTS
    if version == "2.5":
        listed = "\n".join(f"- `{path}`" for path in others.values())
        text = _SPLIT.format(file=file, hub=released.SPLIT, others=listed)
        flags = {"text-encoder": "text_encoder", "video-vae": "vae", "audio-vae": "audio_vae"}
        paths = f"--transformer-path {shlex.quote(file)}" + "".join(
            f" --{flag}-path {PurePosixPath('LTX-2.5', others[key])}" for flag, key in flags.items()
        )
        needs = "`LTX-2.5` is the folder with those files."
    else:
        text, flag = _WHOLE.format(file=file), "distilled-" if is_distilled else ""
        paths = f"--{flag}checkpoint-path {shlex.quote(file)} --gemma-root GEMMA"
        needs = "`GEMMA` is a download of `google/gemma-3-12b-it-qat-q4_0-unquantized`."
    if not _QUANTIZATION.keys() >= set(formats):
        return f"{text}\n\nLightricks' pipelines do not read INT8."
    more = "".join(f" --quantization {_QUANTIZATION[form]}" for form in formats)
    if is_distilled:
        more += " --spatial-upsampler-path UPSCALER"
        needs += f" `UPSCALER` is Lightricks' spatial upscaler for {version}."
    module = "distilled" if is_distilled else "ti2vid_one_stage"
    return text + _PIPELINE.format(needs=needs, module=module, paths=paths, more=more)
