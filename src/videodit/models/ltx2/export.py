"""LTX-2 as a diffusers pipeline, and as Lightricks' single file."""

import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from videodit.core.imports import quiet_import
from videodit.models.family import Weights
from videodit.models.ltx2 import (
    encoders,
    original_config,
    released,
    single_file,
    state_dict_adapter,
)
from videodit.models.parts import Part, copy_tokenizer
from videodit.models.renaming import renamed
from videodit.models.weight_files import read_metadata, read_weights

_DIFFUSERS = {
    "vae": "AutoencoderKLLTX2Video",
    "audio_vae": "AutoencoderKLLTX2Audio",
    "connectors": "LTX2TextConnectors",
}
_TO_ORIGINAL = {
    "connectors": state_dict_adapter.CONNECTORS_TO_ORIGINAL,
    "vae": state_dict_adapter.VAE_TO_ORIGINAL,
    "audio_vae": state_dict_adapter.AUDIO_VAE_TO_ORIGINAL,
    "vocoder": state_dict_adapter.VOCODER_TO_ORIGINAL,
}
_NEEDED_METADATA = ("config", "model_version", "gemma_source_checkpoint", "license")
IN_ONE_FILE = list(_TO_ORIGINAL)
"""What a checkpoint of 2.0 or 2.3 holds beside the transformer."""


def index(config: dict[str, Any], task: str) -> dict[str, Any]:
    """Return the `model_index.json` of a pipeline whose transformer has this config."""
    gemma = "gemma4_unified" if released.version_of(config) == "2.5" else "gemma3"
    return {
        "_class_name": "LTX2ImageToVideoPipeline" if task == "i2v" else "LTX2Pipeline",
        "transformer": ("diffusers", released.TRANSFORMER_CLASS),
        "text_encoder": ("transformers", encoders.GEMMA_CLASSES[gemma]),
        "tokenizer": ("transformers", "GemmaTokenizerFast"),
        "vocoder": ("ltx2", _vocoder(config)),
    } | {name: ("diffusers", kind) for name, kind in _DIFFUSERS.items()}


def save_encoders(
    part: Callable[[str], Part], vocabulary: Path, config: dict[str, Any], folder: Path
) -> None:
    """Save every part but the transformer, whose `config` this is, in diffusers' layout."""
    for name in IN_ONE_FILE:
        part(name).save(folder / name, _class_of(name, config))
    if (tokenizer := encoders.Tokenizer(vocabulary)).adds_bos:  # which diffusers would not
        tokenizer.save(folder / "tokenizer")
    else:
        copy_tokenizer(vocabulary, folder / "tokenizer")
    gemma = part("text_encoder")
    gemma.save(folder / "text_encoder", encoders.gemma_class(gemma))


def rest_of_file(transformer: single_file.Transformer) -> tuple[Weights, dict[str, str]]:
    """Return the other tensors and the metadata of the single file that a transformer is in."""
    # Others, such as the workflow that ComfyUI saves there, may hold paths and prompts.
    stored = read_metadata(transformer.repository.file())
    metadata = {key: stored[key] for key in _NEEDED_METADATA if key in stored}
    return read_weights(transformer.files(), lambda name: not transformer.owns(name)), metadata


def rest_of_new_file(
    config: dict[str, Any], part: Callable[[str], Part] | None
) -> tuple[Weights, dict[str, str]]:
    """Return the other tensors and the metadata for a model that came from no whole file.

    2.5 has only its connectors beside the transformer. `nano` has no `part`, and so nothing.
    """
    version = released.version_of(config)
    stated = {"transformer": original_config.transformer(config)}
    metadata = {"model_version": f"{version}.0"}
    if part is None:
        return (), metadata | {"config": json.dumps(stated)}
    names = ["connectors"] if version == "2.5" else IN_ONE_FILE
    for name in names:
        own = _with_defaults(_class_of(name, config), part(name).config())
        section = "transformer" if name == "connectors" else name
        stated[section] = stated.get(section, {}) | getattr(original_config, name)(own)
    if version == "2.5":  # Lightricks' code checks that the text encoder is the model's own
        gemma = part("text_encoder").config().get("gemma_version", released.GEMMA_VERSION)
        metadata["gemma_source_checkpoint"] = json.dumps({"gemma_version": gemma})
    tensors = (
        (renamed(key, _TO_ORIGINAL[name]), tensor)
        for name in names
        for key, tensor in part(name).weights()
    )
    return tensors, metadata | {"config": json.dumps(stated)}


def _with_defaults(model_class: Any, config: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(model_class.__init__).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters} | config


def _class_of(name: str, config: dict[str, Any]) -> Any:
    with quiet_import():
        import diffusers.pipelines.ltx2

        if name == "vocoder":
            return getattr(diffusers.pipelines.ltx2, _vocoder(config))
        return getattr(diffusers, _DIFFUSERS[name])


def _vocoder(config: dict[str, Any]) -> str:
    return "LTX2Vocoder" if config["use_prompt_embeddings"] else "LTX2VocoderWithBWE"
