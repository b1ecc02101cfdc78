"""Where each part of a pretrained LTX-2 comes from: a diffusers folder, a single file or a swap."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.core.imports import quiet_import
from videodit.files.checksums import digest_of
from videodit.models.family import Weights
from videodit.models.ltx2 import encoders, export, released, single_file
from videodit.models.parts import Part, SavedPart, parameters_of
from videodit.models.pipelines import BasePipeline
from videodit.models.repository import Repository
from videodit.models.weight_files import read_shapes

TRANSFORMER, GEMMA = "transformer", "text_encoder"


class Pipeline(BasePipeline):
    """A pretrained LTX-2: its configs, its weights and its encoders."""

    text_tokens = encoders.TEXT_TOKENS
    min_tokens_per_side = 2  # the VAE pads by reflection

    def __init__(
        self, location: str, revision: str | None, swaps: Mapping[str, str], variant: str = ""
    ) -> None:
        """Open the model. Where 2.5's two transformers are both there, `variant` chooses."""
        super().__init__(location := _split_transformer(location, variant), revision, swaps)
        as_released = not (self._repository.is_local or revision or TRANSFORMER in swaps)
        self._release = released.transformer_of(location) if as_released else None
        self._is_full = variant == "2.5"
        if "audio_vae" in swaps:
            self._swaps["vocoder"] = self._swaps["audio_vae"]

    def part(self, name: str) -> Part:
        repository = self._swaps.get(name, self._repository)
        # A single file's connectors were trained with its transformer.
        if name == "connectors" and (swap := self._swaps.get(TRANSFORMER)) and swap.is_file:
            own = single_file.Connectors(swap, "")
            repository = swap if read_shapes(own.files(), own.owns) else repository
        if repository.is_file and name not in (TRANSFORMER, *self._swaps):
            if name == "connectors":
                return self._connectors_in(repository)
            repository = self._home_of(name, repository)
        if repository.is_file:
            return single_file.PARTS[name](repository, "")
        folders = [name, f"export/{name}", ""] if name in self._swaps else [name]
        if name == TRANSFORMER and self._is_full:  # beside the distilled one, in `transformer`
            folders.insert(0, "transformer_full")
        for folder in folders:
            if repository.files(folder, "config.json"):
                return SavedPart(repository, folder, released.NOT_THE_DEFAULTS.get(name))
        raise repository.error(
            f"has no {name}/config.json: give a diffusers pipeline, or Lightricks' single file"
        )

    def config(self) -> dict[str, Any]:
        """Return the transformer's diffusers config."""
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

    def parameters(self, name: str) -> int:
        """Count a part's parameters. A single file holds several, so it gets the release's."""
        repository = self._swaps.get(name, self._repository)
        is_local = repository.is_local and not repository.is_file
        return parameters_of(lambda: self.part(name), released.PARAMETERS[name], is_local)

    def digest(self, parts: Sequence[str]) -> str | None:
        digests = []
        try:
            for name in parts:
                more = [self._vocabulary()] if name == GEMMA else []
                digests.append(self.part(name).digest(*more))
        except UserError:
            return None
        return digest_of(digests)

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

    def initial_weights(self, expert: str, seed: int) -> Weights:
        """Return the transformer's pretrained weights."""
        part = self.part(TRANSFORMER)
        if self._release:  # until now, the built-in config was taken on trust
            part.check_still(self._release)
        return part.weights()

    def load_codec(self, compute: Compute | None) -> encoders.VideoVAE:
        """Load the video VAE in fp32. Without `compute`, build it and read no weights."""
        with quiet_import():
            from diffusers import AutoencoderKLLTX2Video

        if compute is None:
            # For an estimate, any release's VAE is taken to be 19B's, so nothing is downloaded.
            config = released.VAE if self._release else self.part("vae").config()
            return encoders.VideoVAE(AutoencoderKLLTX2Video.from_config(config))
        vae = self.part("vae").load(AutoencoderKLLTX2Video, torch.float32)
        return encoders.VideoVAE(vae.to(compute.device))

    def load_sound_codec(self, compute: Compute) -> encoders.AudioVAE:
        return encoders.AudioVAE(self.part("audio_vae"), self.part("vocoder"), compute.device)

    def load_text_encoder(self, compute: Compute) -> encoders.TextEncoder:
        gemma, connectors = self.part(GEMMA), self.part("connectors")
        encoders.gemma_class(gemma)
        if self._is_split() != (gemma.config()["model_type"] != "gemma3"):
            wanted = "its own Gemma 4" if self._is_split() else "Gemma 3"
            raise gemma.repository.error(f"is for another version: this LTX-2 needs {wanted}")
        return encoders.TextEncoder(gemma, connectors, self._vocabulary(), compute)

    def caption_overflow(self) -> Callable[[str], bool]:
        return encoders.Tokenizer(self._vocabulary()).overflows

    def save_encoders(self, folder: Path) -> None:
        export.save_encoders(self.part, self._vocabulary(), self.config(), folder)

    def rest_of_single_file(self) -> tuple[Weights, dict[str, str]]:
        """Return all else that the model's single file had, or would have had if it had none."""
        transformer = self.part(TRANSFORMER)
        if isinstance(transformer, single_file.Transformer) and not self._lends_to(transformer):
            return export.rest_of_file(transformer)
        return export.rest_of_new_file(self.config(), self.part)

    def _lends_to(self, transformer: Part) -> bool:
        """Return whether a whole file of this transformer would need parts from elsewhere."""
        names = ["connectors"] if self._is_split() else export.IN_ONE_FILE
        return any(self.part(name).repository is not transformer.repository for name in names)

    def _vocabulary(self) -> Path:
        """Find the tokenizer's vocabulary. Without it a tokenizer loads, and knows no words."""
        if isinstance(gemma := self.part(GEMMA), single_file.Gemma):
            return gemma.vocabulary()
        places = [(gemma.repository, "tokenizer"), (gemma.repository, gemma.folder)]
        if not self._repository.is_file:
            places.append((self._repository, "tokenizer"))
        for repository, folder in places:
            for pattern in ("tokenizer.json", "tokenizer.model"):
                if found := repository.files(folder, pattern):
                    return found[0]
        raise gemma.repository.error("has no tokenizer/tokenizer.json: download it again")

    def _is_split(self) -> bool:
        return released.version_of(self.config()) == "2.5"

    def _home_of(self, name: str, file: Repository) -> Repository:
        """Return where a part is, given the file that has the transformer."""
        key = "audio_vae" if name == "vocoder" else name
        if self._is_split():
            return _split_part(key, file)
        if name != GEMMA:
            return file
        beside = Path(file.location).parent  # as in Lightricks' repository
        is_there = file.is_local and (beside / GEMMA).is_dir()
        return Repository(f"model.{GEMMA}", str(beside) if is_there else released.WITH_GEMMA)

    def _connectors_in(self, file: Repository) -> Part:
        """Return a file's connectors. 2.5 keeps their first projection in the text encoder's."""
        own = single_file.Connectors(file, "")
        if not self._is_split() or read_shapes(own.files(), single_file.is_projection):
            return own
        if not isinstance(gemma := self.part(GEMMA), single_file.Gemma):
            raise file.error(
                f"lacks the text's projection: give Lightricks' {released.SPLIT_PARTS[GEMMA]} as "
                "model.text_encoder"
            )
        return single_file.Connectors(file, "", gemma)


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


def _split_part(name: str, transformer: Repository) -> Repository:
    """Find one of 2.5's files: in its own folder beside the transformer's, or else on the Hub."""
    key, path = f"model.{name}", PurePosixPath(released.SPLIT_PARTS[name])
    if transformer.location.lower().startswith(f"{released.SPLIT.lower()}/"):
        return transformer.beside(key, str(path))
    here, in_any_dtype = Path(transformer.location).parent, path.name.replace("bf16", "*")
    folders = [here.parent / path.parent, here] if transformer.is_local else []
    found = [file for folder in folders for file in sorted(folder.glob(in_any_dtype))]
    return Repository(key, str(found[0]) if found else f"{released.SPLIT}/{path}")
