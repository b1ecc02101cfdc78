"""Where each part of a pretrained LTX-2 comes from: a diffusers folder, a single file or a swap."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from videodit.core.digest import digest_of
from videodit.core.errors import UserError
from videodit.models.ltx2 import released, single_file
from videodit.models.parts import Part, SavedPart, parameters_of
from videodit.models.pipelines import BasePipeline
from videodit.models.repository import Repository
from videodit.models.weight_files import read_shapes

TRANSFORMER, GEMMA = "transformer", "text_encoder"


class Pipeline(BasePipeline):
    def __init__(self, location: str, revision: str | None, swaps: Mapping[str, str]) -> None:
        super().__init__(location, revision, swaps)
        as_released = not (self._repository.is_local or revision or TRANSFORMER in swaps)
        self._release = released.transformer_of(location) if as_released else None

    def part(self, name: str) -> Part:
        repository = self._swaps.get(name, self._repository)
        # A single file's connectors were trained with its transformer.
        if name == "connectors" and (swap := self._swaps.get(TRANSFORMER)) and swap.is_file:
            own = single_file.Connectors(swap, "")
            repository = swap if read_shapes(own.files(), own.owns) else repository
        if repository.is_file and name == GEMMA:
            repository = self._gemma_for(repository)
        if repository.is_file:
            return single_file.PARTS[name](repository, "")
        for folder in (name, f"export/{name}", "") if name in self._swaps else (name,):
            if repository.files(folder, "config.json"):
                return SavedPart(repository, folder, released.NOT_THE_DEFAULTS.get(name))
        raise repository.error(
            f"has no {name}/config.json: give a diffusers pipeline, or Lightricks' single file"
        )

    def config(self) -> dict[str, Any]:
        """The transformer's."""
        if self._release:
            return self._release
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

    def vae_config(self) -> dict[str, Any]:
        """For an estimate. Any release's is taken to be that of 19B, so nothing is downloaded."""
        return released.VAE if self._release else self.part("vae").config()

    def parameters(self, name: str) -> int:
        """A single file holds several encoders, so it is not counted."""
        repository = self._swaps.get(name, self._repository)
        is_local = repository.is_local and not repository.is_file
        return parameters_of(lambda: self.part(name), released.PARAMETERS[name], is_local)

    def check_config(self) -> None:
        """Before its weights are read, since until then a released model's is taken on trust."""
        if self._release:
            self.part(TRANSFORMER).check_still(self._release)

    def check_text_fits(self, widths: tuple[int, int]) -> None:
        config, keys = (
            self.part("connectors").config(),
            ("num_attention_heads", "attention_head_dim"),
        )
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
        """Checked here, because without this file a tokenizer loads, and knows no words."""
        gemma = self.part(GEMMA)
        places = [(gemma.repository, "tokenizer"), (gemma.repository, gemma.folder)]
        places += [] if self._repository.is_file else [(self._repository, "tokenizer")]
        for repository, folder in places:
            for pattern in ("tokenizer.json", "tokenizer.model"):
                if found := repository.files(folder, pattern):
                    return found[0]
        raise gemma.repository.error("has no tokenizer/tokenizer.json: download it again")

    def digest(self, parts: Sequence[str]) -> str | None:
        try:
            return digest_of(
                [self.part(p).digest(*[self.vocabulary()] if p == GEMMA else []) for p in parts]
            )
        except UserError:
            return None

    def _gemma_for(self, file: Repository) -> Repository:
        """The pipeline that the file lies in, as in Lightricks' repository, or else the Hub's."""
        if GEMMA in self._swaps:
            raise file.error("is one file: give the folder of Gemma, or a pipeline that has it")
        beside = Path(file.location).parent
        is_there = file.is_local and (beside / GEMMA).is_dir()
        return Repository(f"model.{GEMMA}", str(beside) if is_there else released.WITH_GEMMA)
