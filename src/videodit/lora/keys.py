"""What other trainers' LoRA files say, in their keys and their settings, of each tensor."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from videodit.core.errors import UserError
from videodit.files.text import read_text

_FILES = ("adapter*.safetensors", "pytorch_lora_weights.safetensors")
_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?:(?:model\.)?diffusion_model\.)?"
    r"(?:(?P<part>transformer(?:_[12])?|pipe\.(?:dit2?|vace))\.)?(?P<layer>.+?)\."
    r"(?:lora[_.](?P<factor>A|B|down|up)(?:(?:\.\w+)?\.(?P<leaf>weight|bias))?"
    r"|(?P<other>(?:lora_)?alpha|lora_rank|diff(?:_[bm])?))"
)
_EXPERTS = {"transformer_1": 0, "transformer_2": 1, "pipe.dit2": 1}
_OTHER_METHODS = {
    "DoRA": "dora_|magnitude",
    "LoKr": r"\.lokr_",
    "LoHa": r"\.hada_",
    "OFT": r"\.oft_",
}


class Key(NamedTuple):
    """What a tensor of an adapter file is."""

    expert: int | None
    """The number of its expert, from the noisiest, if the key says that."""
    layer: str
    kind: str
    """`down`, `up`, `up_bias`, `alpha`, `rank`, `diff` or `diff_b`."""


def adapter_files_among(names: Iterable[str]) -> list[str]:
    """Return the adapters in a folder of videodit's, peft's or diffusers'."""
    return sorted(name for name in names if any(fnmatch(name, each) for each in _FILES))


def parse_keys(file: Path, keys: Collection[str]) -> dict[str, Key]:
    """Return what each key is. Raise UserError for one that is no part of a plain LoRA."""
    found = {}
    for key in keys:
        if not (parts := _KEY.fullmatch(_WRAPPERS.sub("", key))):
            method = next((n for n, mark in _OTHER_METHODS.items() if re.search(mark, key)), None)
            what = f"is a {method}" if method else "is not a plain LoRA"
            raise UserError(f"{file} {what}, since it holds {key}: use a plain LoRA")
        layer, other = parts["layer"], (parts["other"] or "").removeprefix("lora_")
        factor = {"A": "down", "B": "up"}.get(parts["factor"], parts["factor"])
        kind = other or ("up_bias" if parts["leaf"] == "bias" else factor)
        if kind == "diff_m":  # LightX2V's, for a block's modulation table
            layer, kind = f"{layer}.modulation", "diff"
        found[key] = Key(_EXPERTS.get(parts["part"]), layer, kind)
    if {key.expert for key in found.values()} == {None, 1}:  # diffusers numbers only the second
        return {name: key._replace(expert=key.expert or 0) for name, key in found.items()}
    return found


def stated_scaling(
    file: Path, metadata: Mapping[str, str], keys: Collection[str], expert: int | None
) -> dict[str, Any]:
    """Return peft's `lora_alpha`, `alpha_pattern` and `use_rslora`, from wherever they are stated.

    A layer's own `alpha` tensor comes before these.
    """
    of_peft, of_lightricks = file.with_name("adapter_config.json"), None
    if fnmatch(file.name, "lora_weights_step_*"):  # the file itself does not say
        of_lightricks = file.absolute().parent.with_name("training_config.yaml")
    try:
        if file.name == "adapter_model.safetensors" and of_peft.exists():
            return dict(json.loads(read_text(of_peft)))
        if of_lightricks and of_lightricks.exists():
            return {
                "lora_alpha": yaml.load(read_text(of_lightricks), yaml.BaseLoader)["lora"]["alpha"]
            }
        if text := metadata.get("lora_adapter_metadata") or metadata.get("lora_config"):
            stated = json.loads(text)
            prefixes = ["", "transformer.", *["transformer_2."] * (expert == 1)]
            return {
                k.removeprefix(p): v for p in prefixes for k, v in stated.items() if k.startswith(p)
            }
        # A file that was converted to lora_A and lora_B keeps this, but has it multiplied in.
        alpha = metadata.get("ss_network_alpha", "")
        if re.fullmatch(r"[\d.]+", alpha) and any(".lora_down." in key for key in keys):
            return {"lora_alpha": alpha}
    except (ValueError, TypeError, AttributeError, KeyError, yaml.YAMLError):
        raise UserError(f"the settings of {file} are damaged: download it again") from None
    return {}
