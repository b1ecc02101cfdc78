"""LTX-2 as a Family. diffusers is imported late, so that a config error does not wait for it."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import Field, PositiveInt, field_validator, model_validator
from torch import Tensor, nn

from videodit.core.batch import Conditions, Latents
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.core.shapes import ClipShape, Geometry, LatentFormat, SoundFormat
from videodit.files.paths import absolute_if_present
from videodit.models.building import build_on_meta
from videodit.models.family import (
    Codec,
    Inputs,
    KnownAs,
    SingleFileRules,
    SoundCodec,
    TextEncoder,
    Weights,
)
from videodit.models.ltx2 import encoders, export, forward, nano, released, state_dict_adapter
from videodit.models.ltx2.parallel import split_model
from videodit.models.ltx2.pipeline import GEMMA, TRANSFORMER, PretrainedLTX2
from videodit.models.nano import CosineCodec
from videodit.models.parts import renamed
from videodit.models.pipelines import PipelineFamily
from videodit.models.splitting import check_sizes
from videodit.models.workflow import Workflow
from videodit.parallel.mesh import Mesh, MeshShape

_BLOCK = r"^transformer_blocks\.\d+\."
_PROJECTION = r"\.to_([qkv]|out\.0)$"  # not the gates of 2.3
_ALL = _BLOCK + rf"(\w+{_PROJECTION}|\w*ff\.)"
_DEPLOYED = (
    rf"attn1{_PROJECTION}|(attn2|audio_to_video_attn)\.to_(q|out\.0)$"
    r"|video_to_audio_attn\.to_[kv]$|ff\."
)
_SIZES = ("layers", "heads", "head_dim", "audio_head_dim")
_SWAPS = (TRANSFORMER, GEMMA, "vae", "audio_vae")
_ENCODERS = {"codec": ["vae"], "text": [GEMMA, "connectors"], "sound": ["audio_vae", "vocoder"]}


class LTX2(PipelineFamily):
    """LTX-2, 2.3 and 2.5, with sound. `configs/hydra/model/ltx2.yaml` describes the settings."""

    layer_sets: ClassVar[dict[str, str]] = {
        "deployment": _BLOCK + f"({_DEPLOYED})",  # those whose input is the video's tokens
        "all": _ALL,
        "attention": _BLOCK + rf"\w+{_PROJECTION}",
        "self_attention": _BLOCK + rf"(audio_)?attn1{_PROJECTION}",
        "ffn": _BLOCK + r"\w*ff\.",
    }
    self_attention: ClassVar[str | None] = _BLOCK + "attn1$"
    adapted_layers: ClassVar[str] = _ALL
    swappable: ClassVar[tuple[str, ...]] = _SWAPS
    has_dynamic_shift: ClassVar[bool] = True
    nano_revision: ClassVar[str] = nano.REVISION
    # Lightricks' pipelines run a file in its own dtypes, and under one format with static scales.
    single_file: ClassVar[SingleFileRules] = SingleFileRules(
        torch.bfloat16, needs_input_scale=True, mixes_formats=False
    )

    transformer: str | None
    text_encoder: str | None
    vae: str | None
    audio_vae: str | None
    audio: bool | Literal["auto"]
    cross_timestep: forward.CrossTimestep

    layers: PositiveInt | None
    heads: PositiveInt | None
    head_dim: int | None = Field(gt=0, multiple_of=16)
    audio_head_dim: int | None = Field(gt=0, multiple_of=16)

    @field_validator("pretrained", *_SWAPS)
    @classmethod
    def _absolute(cls, location: str | None) -> str | None:
        return None if location is None else absolute_if_present(location)

    @field_validator("audio", mode="before")
    @classmethod
    def _one_of_three(cls, audio: object) -> object:
        if audio != "auto" and not isinstance(audio, bool):
            raise ValueError("should be auto, true or false")
        return audio

    @model_validator(mode="after")
    def _one_source_of_weights(self) -> Self:
        self.check_source("19b", ("revision", *_SWAPS), _SIZES)
        return self

    def geometry(self) -> Geometry:
        config, sound = self._config(), None
        text_width, audio_text_width = forward.text_widths(config)
        if self.audio:
            rate = config["audio_sampling_rate"]
            tokens = rate / config["audio_hop_length"] / config["audio_scale_factor"]
            sound = SoundFormat(rate, tokens, config["audio_in_channels"], audio_text_width)
        frames, pixels, _ = config["vae_scale_factors"]
        text = nano.FORMAT.text_tokens if self.pretrained is None else encoders.TEXT_TOKENS
        least = 1 if self.pretrained is None else 2  # the VAE pads by reflection
        latents = LatentFormat(config["in_channels"], frames, pixels, text, text_width, sound=sound)
        return Geometry("LTX-2", latents, frames, pixels, min_tokens_per_side=least)

    def build(self, expert: str) -> nn.Module:
        model = build_on_meta(self._config())
        forward.set_processors(model, Mesh())
        for block in self.blocks(model):
            forward.isolate_silent_samples(block)
            if not self.audio:
                forward.skip_audio(block)
        return model

    def initial_weights(self, expert: str, seed: int) -> Weights:
        if (pipeline := self._pipeline()) is None:
            return nano.nano_weights(self._config(), seed, expert)
        part = pipeline.part(TRANSFORMER)
        if pipeline.release:  # until now, the built-in config was taken on trust
            part.check_still(pipeline.release)
        return part.weights()

    def blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        return list(model.get_submodule("transformer_blocks").children())

    def velocity(
        self, model: nn.Module, latents: Latents, sigma: Tensor, conditions: Conditions
    ) -> Latents:
        return forward.velocity(model, latents, sigma, conditions, self.cross_timestep)

    def load_codec(self, compute: Compute) -> Codec:
        if (pipeline := self._pipeline()) is None:
            return CosineCodec(nano.FORMAT)
        vae = pipeline.part("vae").load(encoders.diffusers_class(encoders.VIDEO_VAE), torch.float32)
        return encoders.VideoVAE(vae.to(compute.device))

    def load_text_encoder(self, compute: Compute) -> TextEncoder:
        if (pipeline := self._pipeline()) is None:
            return nano.SharedText(compute.device)
        gemma, connectors = pipeline.part(GEMMA), pipeline.part("connectors")
        encoders.gemma_class(gemma)  # which refuses any other kind of model
        if pipeline.is_split != (gemma.config()["model_type"] != "gemma3"):
            wanted = "its own Gemma 4" if pipeline.is_split else "Gemma 3"
            raise gemma.repository.error(f"is for another version: this LTX-2 needs {wanted}")
        return encoders.LTX2TextEncoder(gemma, connectors, pipeline.vocabulary(), compute)

    def check(self) -> None:
        if pipeline := self._pipeline():
            pipeline.check_text_fits(forward.text_widths(pipeline.config))

    def caption_overflow(self) -> Callable[[str], bool]:
        if (pipeline := self._pipeline()) is None:
            return super().caption_overflow()
        return encoders.LTX2Tokenizer(pipeline.vocabulary()).overflows

    def describe(self) -> list[str]:
        branches = "video and audio train together"
        if not self.audio:
            branches = "video only: the audio branch does not run, and exports keep it as it was"
        if self.pretrained is None:
            return [
                "LTX-2 nano: the small model, which needs no download and trains from scratch",
                "for a real one: python train.py model=ltx2 precision=nvfp4_qat model.variant=19b "
                "data.train=clips/",
                branches,
            ]
        hint = "a distilled model needs model.variant=distilled"
        return [*self._describe_source("LTX-2, fine-tuning", hint), branches]

    def inputs(self) -> Inputs:
        return Inputs(frames="prefix")

    def load_sound_codec(self, compute: Compute) -> SoundCodec:
        if (pipeline := self._pipeline()) is None:
            return nano.MelCodec(compute.device)
        vae, vocoder = pipeline.part("audio_vae"), pipeline.part("vocoder")
        return encoders.AudioVAE(vae, vocoder, compute.device)

    def with_sound(self, present: bool) -> Self:
        if self.audio is True and not present:
            raise UserError(
                "model.audio=true, and no sample of data.train has sound: remove it or, for tars "
                "that were encoded with model.audio=false, encode them again"
            )
        return self.model_copy(update={"audio": present}) if self.audio == "auto" else self

    def idle_part(self) -> str | None:
        return None if self.audio else "audio|a2v|av_cross"

    def skipped_part(self) -> str | None:
        return self.idle_part()

    def check_split(self, shape: MeshShape, block_size: int) -> None:
        config = self._config()
        for branch in ("", "audio_"):
            heads = config[f"{branch}num_attention_heads"]
            check_sizes(heads, [heads * config[f"{branch}attention_head_dim"]], shape, block_size)

    def split(self, model: nn.Module, mesh: Mesh) -> None:
        split_model(model, mesh)

    def pipeline_index(self, task: str) -> dict[str, Any]:
        return export.pipeline_index(self._config(), task)

    def save_encoders(self, folder: Path) -> None:
        if pipeline := self._pipeline():
            export.save_encoders(pipeline, folder)

    def original_name(self, name: str) -> str:
        return renamed(name, state_dict_adapter.TransformerPart.to_original)

    def rest_of_single_file(self) -> tuple[Weights, dict[str, str]]:
        return export.rest_of_single_file(self._config(), self._pipeline())

    def single_file_usage(self, files: Sequence[str], formats: Collection[str]) -> str:
        if self.pretrained is None:
            return "It has only a transformer, since no other program has `nano`'s encoders."
        version = released.version_of(self._config())
        return export.single_file_usage(version, files[0], formats, self.variant)

    def known_as(self, task: str) -> KnownAs | None:
        if self.pretrained is None or task not in ("t2v", "i2v"):
            return None
        version = released.version_of(self._config())
        silent = "" if self.audio else " without its audio branch"
        return KnownAs(f"LTX-{version}{silent}", f"Lightricks/LTX-{version.removesuffix('.0')}")

    def fill_workflow(self, graph: Workflow) -> None:
        if self.known_as(graph.task) and released.version_of(self._config()) != "2.5":
            export.fill_workflow(graph, bool(self.audio))

    def usage_note(self) -> str:
        return "" if self.audio else export.VIDEO_ONLY

    def adapted_name(self, name: str) -> str:
        return state_dict_adapter.adapted_name(name)

    def text_name(self, name: str) -> str | None:
        return state_dict_adapter.connectors_name(name) if self.pretrained else None

    def outline_codec(self) -> Codec:
        if (pipeline := self._pipeline()) is None:
            return CosineCodec(nano.FORMAT)
        # For an estimate, any release's VAE is taken to be 19B's, so nothing is downloaded.
        config = released.VAE if pipeline.release else pipeline.part("vae").config()
        return encoders.VideoVAE(encoders.diffusers_class(encoders.VIDEO_VAE).from_config(config))

    def forward_flops(self, shape: ClipShape) -> int:
        return sum(self._flops(shape))

    def attention_flops(self, shape: ClipShape) -> int:
        return self._flops(shape)[1]

    def _flops(self, shape: ClipShape) -> tuple[int, int]:
        geometry = self.geometry()
        audio = sound.latent_shape(shape)[0] if (sound := geometry.latents.sound) else 0
        text = geometry.latents.text_tokens
        return forward.block_flops(self._config(), geometry.tokens(shape), audio, text)

    def _encoders(self) -> dict[str, list[str]]:
        return {name: parts for name, parts in _ENCODERS.items() if self.audio or name != "sound"}

    def _pipeline(self) -> PretrainedLTX2 | None:
        return self._open(PretrainedLTX2, self.variant)

    def _config(self) -> dict[str, Any]:
        if pipeline := self._pipeline():
            return pipeline.config
        return nano.nano_config(*(getattr(self, key) for key in _SIZES))
