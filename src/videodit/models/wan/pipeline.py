"""Where each part of a pretrained Wan comes from: the pipeline, in either layout, or a swap."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from videodit.core.errors import UserError
from videodit.core.shapes import LatentFormat
from videodit.models.parts import Part, SavedPart
from videodit.models.pipelines import BasePipeline, find_vocabulary
from videodit.models.repository import INDEX, Repository
from videodit.models.wan import encoders, released
from videodit.models.wan.state_dict_adapter import (
    CLIPPart,
    UMT5Part,
    WanTransformerPart,
    WanVAEPart,
)

HIGH, LOW = "transformer", "transformer_2"
EXPERT_LABELS = {HIGH: "high_noise", LOW: "low_noise"}
_EXPERT_FOLDERS = {HIGH: "high_noise_model", LOW: "low_noise_model"}
_ORIGINAL_PARTS: dict[str, type[Part]] = {
    HIGH: WanTransformerPart,
    LOW: WanTransformerPart,
    "vae": WanVAEPart,
    "text_encoder": UMT5Part,
    "image_encoder": CLIPPart,
}
PARTS = tuple(_ORIGINAL_PARTS)


class PretrainedWan(BasePipeline):
    """The parts and configs of a pretrained Wan."""

    def __init__(self, location: str, revision: str | None, swaps: Mapping[str, str]) -> None:
        super().__init__(location, revision, swaps)
        if self._repository.is_file:
            raise self._repository.error(
                "is one file, and the encoders are needed too: give it as model.transformer, "
                "beside model.variant or a whole pipeline in model.pretrained"
            )
        as_released = not self._repository.is_local and revision is None
        self._release = released.release_of(location) if as_released else None
        self._configs: dict[str, dict[str, Any]] = {}

    def part(self, name: str) -> Part:
        if name in self._swaps:
            return _swapped(self._swaps[name], name)
        if self._index is not None:
            return SavedPart(self._repository, name)
        is_expert = name in _EXPERT_FOLDERS and self.boundary is not None
        return _ORIGINAL_PARTS[name](self._repository, _EXPERT_FOLDERS[name] if is_expert else "")

    def checked_part(self, name: str) -> Part:
        """Return an expert or the VAE, to load. Until now any built-in config was trusted."""
        part = self.part(name)
        if self._release and name not in self._swaps:
            part.check_still(self.config(name))
        return part

    def config(self, name: str) -> dict[str, Any]:
        """Return the diffusers config of an expert or of the VAE."""
        if name not in self._configs:
            self._configs[name] = self._read_config(name)
        return self._configs[name]

    def _read_config(self, name: str) -> dict[str, Any]:
        if self._release and name not in self._swaps:
            return self._release.vae if name == "vae" else self._release.transformer
        part = self.part(name)
        if name == "vae":
            return _of_kind(part, "z_dim", "Wan VAE")
        config = released.DEFAULTS | part.config()
        is_lone_file = name in self._swaps and part.repository.is_file
        if is_lone_file and not self._release and self._index is not None:
            # The file has no head sizes, so it takes those of the model that it replaces.
            own = released.DEFAULTS | SavedPart(self._repository, HIGH).config()
            heads, width = "num_attention_heads", "attention_head_dim"
            if own[heads] * own[width] == config[heads] * config[width]:
                config |= {heads: own[heads], width: own[width]}
        if (kind := config["_class_name"]) not in (released.PLAIN, released.VACE):
            raise part.repository.error(f"holds a {kind}: use one of Wan's models")
        return config | {"out_channels": config["out_channels"] or config["in_channels"]}

    def latent_format(self) -> LatentFormat:
        """Return the shapes and statistics of what the VAE and UMT5 make."""
        vae = self.config("vae")
        return LatentFormat(
            channels=vae["z_dim"],
            frames_per_latent=vae.get("scale_factor_temporal", 4),
            pixels_per_latent=vae.get("scale_factor_spatial", 8),
            text_tokens=encoders.TEXT_TOKENS,
            text_width=self.config(HIGH)["text_dim"],
            mean=tuple(vae["latents_mean"]),
            std=tuple(vae["latents_std"]),
        )

    def check_parts_fit(self, experts: Sequence[str]) -> None:
        """Raise UserError if the parts' sizes disagree, or two experts were given crosswise."""
        first, *others = (self.config(expert) for expert in experts)
        keys = ("_class_name", "in_channels", "out_channels", "image_dim", "text_dim")
        sizes = {key: (first.get(key), other.get(key)) for other in others for key in keys}
        sizes["latent channels"] = first["out_channels"], self.config("vae")["z_dim"]
        if "text_encoder" in self._swaps:
            text = _of_kind(self.part("text_encoder"), "d_model", "UMT5 encoder")
            sizes["text width"] = first["text_dim"], text["d_model"]
        if "image_encoder" in self._swaps:
            image = _of_kind(self.part("image_encoder"), "image_size", "CLIP vision model")
            sizes["image width"] = first.get("image_dim"), image["hidden_size"]
        for what, (one, other) in sizes.items():
            if one != other:
                raise UserError(
                    f"the model's parts differ in {what} ({one} and {other}): take them all from "
                    "one variant"
                )
        if not others:
            return
        for expert, other in [(HIGH, LOW), (LOW, HIGH)]:
            name = Path(self._swaps[expert].location).name if expert in self._swaps else ""
            if EXPERT_LABELS[other] in name.lower() and EXPERT_LABELS[expert] not in name.lower():
                raise self._swaps[expert].error(f"is the other expert: give it as model.{other}")

    @cached_property
    def boundary(self) -> float | None:
        """The lowest sigma of the high-noise expert, or None if there is only one expert."""
        if self._release:
            return self._release.boundary
        if self._index is not None:
            return self._index.get("boundary_ratio") or None
        if not self._repository.files(folder := _EXPERT_FOLDERS[HIGH], "*.json"):
            return None
        config = WanTransformerPart(self._repository, folder).config()
        takes_frames = config["in_channels"] > config["out_channels"]
        return released.I2V_BOUNDARY if takes_frames else released.T2V_BOUNDARY

    def expands_timesteps(self) -> bool:
        """Return whether it was trained with a clean first frame among its tokens, as TI2V was."""
        if not self._release and self._index is not None:
            return bool(self._index.get("expand_timesteps"))
        return self.config(HIGH)["out_channels"] == released.VAE_22["z_dim"]

    def vocabulary(self) -> Path:
        folder = "google/umt5-xxl" if self._index is None else "tokenizer"
        return find_vocabulary((self._repository, folder))

    def image_processor(self) -> dict[str, Any]:
        """Return CLIP's preprocessing. Only diffusers' layout stores it: else it is a resize."""
        place = ("image_processor", "preprocessor_config.json")
        if self._repository.files(*place) and (stored := self._repository.json(*place)):
            return stored
        side = self.part("image_encoder").config().get("image_size", 224)
        return {"size": {"height": side, "width": side}, "do_center_crop": False}

    def _released_parameters(self, name: str) -> int:
        is_new = self.config("vae")["z_dim"] == released.VAE_22["z_dim"]
        return released.PARAMETERS["vae_22" if name == "vae" and is_new else name]

    def _joined(self, digests: list[str]) -> str:
        """Return the digest of an encoder's one part as it is, which encoded tars record."""
        return digests[0]

    @cached_property
    def _index(self) -> dict[str, Any] | None:
        """The contents of `model_index.json`, or None in Wan's own layout."""
        repository = self._repository
        if repository.files("", INDEX):
            return repository.json("", INDEX)
        if repository.files("", "config.json") or repository.files(_EXPERT_FOLDERS[HIGH], "*.json"):
            if _is_saved(repository, ""):
                raise repository.error(
                    "is one model, and not a whole pipeline: give it as model.transformer, beside "
                    "model.variant or a pipeline in model.pretrained"
                )
            return None
        raise repository.error(
            "has no model_index.json, as diffusers' layout does, and no config.json, as Wan's own "
            "does: give the folder that holds the whole model"
        )


def _swapped(repository: Repository, name: str) -> Part:
    """Find a swapped part in a file, in its own folder, or in a pipeline or export."""
    if not repository.is_file:
        for folder in (name, f"export/{name}", ""):
            if _is_saved(repository, folder):
                return SavedPart(repository, folder)
        if repository.files("", INDEX) or repository.files("", "videodit.json"):
            raise repository.error(f"has no {name}/ folder: name the folder of the model to use")
        if name in _EXPERT_FOLDERS and repository.files(_EXPERT_FOLDERS[name], "*.json"):
            return WanTransformerPart(repository, _EXPERT_FOLDERS[name])
    return _ORIGINAL_PARTS[name](repository, "")


def _of_kind(part: Part, key: str, kind: str) -> dict[str, Any]:
    if key not in (config := part.config()):
        raise part.repository.error(f"holds no {kind}: check the path")
    return config


def _is_saved(repository: Repository, folder: str) -> bool:
    """Return whether diffusers or transformers wrote the folder. Wan's configs have other keys."""
    if not repository.files(folder, "config.json"):
        return False
    config = repository.json(folder, "config.json")
    return "num_heads" not in config or "d_model" in config
