"""Where each part of a pretrained LTX-2 comes from: a diffusers folder, a single file or a swap."""

import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from videodit.core.errors import UserError
from videodit.models.ltx2 import released
from videodit.models.ltx2.state_dict_adapter import PARTS, ConnectorsPart, GemmaPart, is_projection
from videodit.models.parts import Part, SavedPart
from videodit.models.pipelines import BasePipeline, find_vocabulary
from videodit.models.repository import Repository
from videodit.models.weight_files import read_shapes

TRANSFORMER, GEMMA = "transformer", "text_encoder"


class PretrainedLTX2(BasePipeline):
    """The parts and config of a pretrained LTX-2."""

    def __init__(
        self, location: str, revision: str | None, swaps: Mapping[str, str], variant: str
    ) -> None:
        """Open the model. Where 2.5's two transformers are both there, `variant` chooses."""
        super().__init__(location := _split_transformer(location, variant), revision, swaps)
        as_released = not (self._repository.is_local or revision or TRANSFORMER in swaps)
        self.release = released.transformer_of(location) if as_released else None
        """The transformer's built-in config, if this is one of Lightricks' models on the Hub."""
        self._is_full = variant == "2.5"
        if "audio_vae" in swaps:
            self._swaps["vocoder"] = self._swaps["audio_vae"]

    def part(self, name: str) -> Part:
        repository = self._source(name)
        # A single file's connectors were trained with its transformer.
        if name == "connectors" and (swap := self._swaps.get(TRANSFORMER)) and swap.is_file:
            own = ConnectorsPart(swap, "")
            repository = swap if read_shapes(own.files(), own.owns) else repository
        if repository.is_file and name not in (TRANSFORMER, *self._swaps):
            if name == "connectors":
                return self._connectors_in(repository)
            repository = self._home_of(name, repository)
        if repository.is_file:
            return PARTS[name](repository, "")
        folders = [name, f"export/{name}", ""] if name in self._swaps else [name]
        if name == TRANSFORMER and self._is_full:  # beside the distilled one, in `transformer`
            folders.insert(0, "transformer_full")
        for folder in folders:
            if repository.files(folder, "config.json"):
                return SavedPart(repository, folder, released.NOT_THE_DEFAULTS.get(name))
        raise repository.error(
            f"has no {name}/config.json: give a diffusers pipeline, or Lightricks' single file"
        )

    @cached_property
    def config(self) -> dict[str, Any]:
        """The transformer's diffusers config."""
        if self.release:
            return self.release
        config = released.TRANSFORMER | (part := self.part(TRANSFORMER)).config()
        if (kind := config["_class_name"]) != released.TRANSFORMER_CLASS:
            raise part.repository.error(f"holds a {kind}: use diffusers' or Lightricks' LTX-2")
        if (config["patch_size"], config["patch_size_t"]) != (1, 1):
            raise part.repository.error("has patches of several latents, as no LTX-2 does")
        if config["rope_type"] != "split":
            raise part.repository.error(
                f"has rope_type={config['rope_type']}, with which LTX-2's weights load and compute "
                'nonsense: set it to "split" in transformer/config.json'
            )
        return config

    @property
    def is_split(self) -> bool:
        """Whether it is 2.5, whose makers keep each part in a file of its own."""
        return released.version_of(self.config) == "2.5"

    def check_text_fits(self, widths: tuple[int, int]) -> None:
        """Raise UserError if a swapped transformer takes other widths than the connectors give."""
        if TRANSFORMER not in self._swaps:
            return
        config = self.part("connectors").config()
        keys = ("num_attention_heads", "attention_head_dim")
        given = tuple(
            math.prod(config[f"{branch}_connector_{key}"] for key in keys)
            for branch in ("video", "audio")
        )
        if given != widths:
            raise self._swaps[TRANSFORMER].error(
                f"takes text of widths {widths}, and the pipeline's connectors give {given}: take "
                "both from one version of LTX-2"
            )

    def vocabulary(self) -> Path:
        if isinstance(gemma := self.part(GEMMA), GemmaPart):
            return gemma.vocabulary()
        places = [(gemma.repository, "tokenizer"), (gemma.repository, gemma.folder)]
        if not self._repository.is_file:
            places.append((self._repository, "tokenizer"))
        return find_vocabulary(*places)

    def _released_parameters(self, name: str) -> int:
        return released.PARAMETERS[name]

    def _home_of(self, name: str, file: Repository) -> Repository:
        """Return where a part is, given the file that has the transformer."""
        key = "audio_vae" if name == "vocoder" else name
        if self.is_split:  # 2.5's are in their own folders beside the transformer's, or on the Hub
            key, path = f"model.{key}", PurePosixPath(released.SPLIT_PARTS[key])
            if file.location.lower().startswith(f"{released.SPLIT.lower()}/"):
                return file.beside(key, str(path))
            here, in_any_dtype = Path(file.location).parent, path.name.replace("bf16", "*")
            folders = [here.parent / path.parent, here] if file.is_local else []
            found = [each for folder in folders for each in sorted(folder.glob(in_any_dtype))]
            return Repository(key, str(found[0]) if found else f"{released.SPLIT}/{path}")
        if name != GEMMA:
            return file
        beside = Path(file.location).parent  # as in Lightricks' repository
        is_there = file.is_local and (beside / GEMMA).is_dir()
        return Repository(f"model.{GEMMA}", str(beside) if is_there else released.WITH_GEMMA)

    def _connectors_in(self, file: Repository) -> Part:
        """Return a file's connectors. 2.5 keeps their first projection in the text encoder's."""
        own = ConnectorsPart(file, "")
        if not self.is_split or read_shapes(own.files(), is_projection):
            return own
        if not isinstance(gemma := self.part(GEMMA), GemmaPart):
            raise file.error(
                f"lacks the text's projection: give Lightricks' {released.SPLIT_PARTS[GEMMA]} as "
                "model.text_encoder"
            )
        return ConnectorsPart(file, "", gemma)


def _split_transformer(location: str, variant: str) -> str:
    """Return the transformer's file if `location` is 2.5's repository, or a copy of it."""
    kind = "distilled" if variant.endswith("distilled") else "dev"
    if location.lower() == released.SPLIT.lower() and not Path(location).exists():
        return f"{location}/{released.SPLIT_TRANSFORMER.format(kind)}"
    files = sorted(Path(location).glob("diffusion_models/*.safetensors"))
    chosen = files if len(files) == 1 else [f for f in files if f"-{kind}-" in f.name]
    if files and len(chosen) != 1:
        raise UserError(
            f"model.pretrained={location} has several transformers: name one, such as {files[0]}"
        )
    return str(chosen[0]) if files else location
