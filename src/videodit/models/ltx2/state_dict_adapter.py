"""The models in Lightricks' files: their tensors' names in diffusers, and their configs.

One file holds all but Gemma. From 2.5 on there is a file for each part.
"""

import json
import re
from pathlib import Path
from typing import Any, ClassVar

from videodit.files.atomic import write_bytes
from videodit.files.cache import cache_dir
from videodit.files.checksums import checksum_of, digest_of
from videodit.files.tensor_files import checksum
from videodit.models.ltx2 import released
from videodit.models.parts import RenamedPart, Rules, Shapes, count_of, digest_once, renamed
from videodit.models.repository import Repository
from videodit.models.weight_files import read_metadata, read_weights

_GEMMA_WIDTH = 3840
_MODEL = r"^(model\.)?diffusion_model\."
_NORMS: Rules = [(r"\.([qk])_norm\.", r".norm_\1.")]
_STATISTICS: Rules = [(r"^per_channel_statistics\.(mean|std)-of-means$", r"latents_\1")]
_STATISTICS_TO_ORIGINAL: Rules = [(r"^latents_(mean|std)$", r"per_channel_statistics.\1-of-means")]


class _InFile(RenamedPart):
    name: ClassVar[str]
    """Its folder in a diffusers pipeline."""
    to_original: ClassVar[Rules]

    def files(self) -> list[Path]:
        return [self.repository.file()]

    def owns(self, name: str) -> bool:
        if "_embeddings_connector." in name or is_projection(name):
            return self.name == "connectors"
        first = name.partition(".")[0]
        if first in ("encoder", "decoder", "per_channel_statistics"):  # a VAE in its own file
            return self.name == "vae"
        return self.name == (first if first in ("vae", "audio_vae", "vocoder") else "transformer")

    def _digest_of(self, file: Path) -> str:
        """Digest only this part's tensors, which fine-tuning the transformer leaves alone."""

        def own() -> str:
            tensors = read_weights([file], self.owns)
            return digest_of(sorted((renamed(n, self.rules), checksum(t)) for n, t in tensors))

        return digest_once(file, self.name, own)

    def _stated(self) -> dict[str, Any]:
        """Return the settings in the file's metadata, for what shapes omit, such as heads."""
        return dict(self._from_metadata("config").get("transformer", {}))

    def _from_metadata(self, key: str) -> dict[str, Any]:
        try:
            return dict(json.loads(read_metadata(self.repository.file()).get(key, "{}")))
        except (ValueError, AttributeError, TypeError):
            raise self.repository.error("has damaged settings: download it again") from None


class TransformerPart(_InFile):
    """The transformer in a single file, of any version."""

    name, label = "transformer", "LTX-2 transformer"
    rules: ClassVar[Rules] = [
        (_MODEL, ""),
        (r"^(audio_)?patchify_proj\.", r"\1proj_in."),
        (r"^(audio_)?adaln_single\.", r"\1time_embed."),
        (r"^(audio_)?prompt_adaln_single\.", r"\1prompt_adaln."),
        (r"^av_ca_(video|audio)_scale_shift_adaln_single\.", r"av_cross_attn_\1_scale_shift."),
        (r"^av_ca_a2v_gate_adaln_single\.", "av_cross_attn_video_a2v_gate."),
        (r"^av_ca_v2a_gate_adaln_single\.", "av_cross_attn_audio_v2a_gate."),
        (r"scale_shift_table_a2v_ca_(video|audio)$", r"\1_a2v_cross_attn_scale_shift_table"),
        *_NORMS,
    ]
    to_original: ClassVar[Rules] = [
        (r"^(audio_)?proj_in\.", r"\1patchify_proj."),
        (r"^(audio_)?time_embed\.", r"\1adaln_single."),
        (r"^(audio_)?prompt_adaln\.", r"\1prompt_adaln_single."),
        (r"^av_cross_attn_(?:(\w+_scale_shift)|\w+_(\w2\w_gate))\.", r"av_ca_\1\2_adaln_single."),
        (r"(video|audio)_a2v_cross_attn_scale_shift_table$", r"scale_shift_table_a2v_ca_\1"),
        (r"\.norm_([qk])\.", r".\1_norm."),
        (r"^", "model.diffusion_model."),
    ]

    def _config(self, shapes: Shapes) -> dict[str, Any]:
        is_later = "transformer_blocks.0.prompt_scale_shift_table" in shapes
        stated = self._stated()
        config = released.TRANSFORMER_23 if is_later else released.TRANSFORMER
        config = config | {"num_layers": count_of(shapes, "transformer_blocks")}
        for branch in ("", "audio_"):
            width, channels = shapes[f"{branch}proj_in.weight"]
            key = f"{branch}num_attention_heads"
            heads = stated.get(key) or config[key]
            config |= {
                key: heads,
                f"{branch}attention_head_dim": width // heads,
                f"{branch}cross_attention_dim": width,
                f"{branch}in_channels": channels,
                f"{branch}out_channels": shapes[f"{branch}proj_out.weight"][0],
            }
        if is_later:  # what 2.5 may leave out or add, stated only if it does
            has = {
                "ff_bias": "transformer_blocks.0.ff.net.2.bias" in shapes,
                "audio_ff_bias": "transformer_blocks.0.audio_ff.net.2.bias" in shapes,
                "use_prompt_adaln_single": "prompt_adaln.linear.weight" in shapes,
            }
            config |= {key: False for key, is_there in has.items() if not is_there}
            if "keyframes_abs_pos_embedding" in shapes:
                config["use_keyframes_abs_pos_embedding"] = True
        else:
            config["caption_channels"] = shapes["caption_projection.linear_1.weight"][1]
        return config


class ConnectorsPart(_InFile):
    """The text connectors in a single file, which turn Gemma's layers into each branch's text."""

    name, label = "connectors", "LTX-2 text connectors"
    rules: ClassVar[Rules] = [
        (_MODEL, ""),
        (r"^text_embedding_projection\.(video_|audio_)?aggregate_embed\.", r"\1text_proj_in."),
        (r"_embeddings_connector\.", "_connector."),
        (r"\.transformer_1d_blocks\.", ".transformer_blocks."),
        *_NORMS,
    ]
    to_original: ClassVar[Rules] = [
        (r"^(\w*)text_proj_in\.", r"text_embedding_projection.\1aggregate_embed."),
        (r"^(\w+)_connector\.", r"model.diffusion_model.\1_embeddings_connector."),
        (r"\.transformer_blocks\.", ".transformer_1d_blocks."),
        (r"\.norm_([qk])\.", r".\1_norm."),
    ]

    def __init__(
        self, repository: Repository, folder: str, gemma: "GemmaPart | None" = None
    ) -> None:
        """Open the file. From 2.5 on the first projection is not there, but in that of `gemma`."""
        super().__init__(repository, folder)
        self._gemma = gemma

    def files(self) -> list[Path]:
        return super().files() + (self._gemma.files() if self._gemma else [])

    def _config(self, shapes: Shapes) -> dict[str, Any]:
        stated, is_later = self._stated(), "video_text_proj_in.weight" in shapes
        width, stacked = shapes["video_text_proj_in.weight" if is_later else "text_proj_in.weight"]
        gemma = stated.get("caption_channels", _GEMMA_WIDTH) if is_later else width
        if self._gemma:
            gemma = self._gemma.config()["text_config"]["hidden_size"]
        config = released.NOT_THE_DEFAULTS["connectors"] | {
            "caption_channels": gemma,
            "text_proj_in_factor": stacked // gemma,
            "per_modality_projections": is_later,
            "proj_bias": is_later,
        }
        heads = stated.get("connector_num_attention_heads", 32 if is_later else 30)
        for branch in ("video", "audio"):
            own = f"{branch}_connector"
            registers, width = shapes[f"{own}.learnable_registers"]
            heads = stated.get(f"{own}_num_attention_heads", heads)
            config |= {
                f"{own}_num_attention_heads": heads,
                f"{own}_attention_head_dim": width // heads,
                f"{own}_num_layers": count_of(shapes, f"{own}.transformer_blocks"),
                f"{own}_num_learnable_registers": registers,
                f"{branch}_hidden_dim": width,
                f"{branch}_gated_attn": is_later,
            }
        return config


class VideoVAEPart(_InFile):
    """The video VAE in a single file."""

    name, label = "vae", "convolutional LTX-2 VAE"
    rules: ClassVar[Rules] = [
        (r"^vae\.", ""),
        # Lightricks numbers stacks of residual blocks and the resamplers between them in one list.
        (r"^encoder\.down_blocks\.8\.", "encoder.mid_block."),
        (r"^decoder\.up_blocks\.0\.", "decoder.mid_block."),
        (
            r"^encoder\.down_blocks\.(\d)\.",
            lambda m: f"encoder.down_blocks.{int(m[1]) // 2}.{_if_odd(m[1], 'downsamplers.0.')}",
        ),
        (
            r"^decoder\.up_blocks\.(\d)\.",
            lambda m: f"decoder.up_blocks.{(int(m[1]) - 1) // 2}.{_if_odd(m[1], 'upsamplers.0.')}",
        ),
        (r"\.res_blocks\.", ".resnets."),
        (r"\.last_(time_embedder|scale_shift_table)", r".\1"),
        *_STATISTICS,
    ]
    to_original: ClassVar[Rules] = [
        (
            r"^encoder\.down_blocks\.(\d)\.(downsamplers\.0\.)?",
            lambda m: f"encoder.down_blocks.{2 * int(m[1]) + bool(m[2])}.",
        ),
        (
            r"^decoder\.up_blocks\.(\d)\.(upsamplers\.0\.)?",
            lambda m: f"decoder.up_blocks.{2 * int(m[1]) + 2 - bool(m[2])}.",
        ),
        (r"^encoder\.mid_block\.", "encoder.down_blocks.8."),
        (r"^decoder\.mid_block\.", "decoder.up_blocks.0."),
        (r"\.resnets\.", ".res_blocks."),
        (r"^decoder\.(time_embedder|scale_shift_table)", r"decoder.last_\1"),
        *_STATISTICS_TO_ORIGINAL,
        (r"^", "vae."),
    ]

    def _config(self, shapes: Shapes) -> dict[str, Any]:
        def stacks(half: str, blocks: str) -> list[str]:
            """Return the names of the residual stacks, in order from pixels to latents."""
            found = [f"{half}.{blocks}.{n}" for n in range(count_of(shapes, f"{half}.{blocks}"))]
            return [*(found if half == "encoder" else found[::-1]), f"{half}.mid_block"]

        def width(stack: str) -> int:
            return shapes[f"{stack}.resnets.0.conv1.conv.weight"][0]

        down, up = stacks("encoder", "down_blocks"), stacks("decoder", "up_blocks")
        known = released.VAE if len(up) == 4 else released.VAE_23
        return known | {
            "latent_channels": shapes["latents_mean"][0],
            "block_out_channels": [width(stack) for stack in down[1:]],
            "layers_per_block": [count_of(shapes, f"{stack}.resnets") for stack in down],
            "decoder_block_out_channels": [
                width(stack) * n for stack, n in zip(up, known["upsample_factor"], strict=False)
            ],
            "decoder_layers_per_block": [count_of(shapes, f"{stack}.resnets") for stack in up],
            "timestep_conditioning": "decoder.scale_shift_table" in shapes,
        }


class AudioVAEPart(_InFile):
    """The audio VAE in a single file."""

    name, label = "audio_vae", "LTX-2 audio VAE"
    rules: ClassVar[Rules] = [(r"^audio_vae\.", ""), *_STATISTICS]
    to_original: ClassVar[Rules] = [*_STATISTICS_TO_ORIGINAL, (r"^", "audio_vae.")]

    def _config(self, shapes: Shapes) -> dict[str, Any]:
        width, levels = shapes["latents_mean"][0], range(count_of(shapes, "encoder.down"))
        return {
            "base_channels": width,
            "ch_mult": [
                shapes[f"encoder.down.{n}.block.0.conv1.conv.weight"][0] // width for n in levels
            ],
            "num_res_blocks": count_of(shapes, "encoder.down.0.block"),
            "latent_channels": shapes["decoder.conv_in.conv.weight"][1],
        }


class VocoderPart(_InFile):
    """The vocoder in a single file, with 2.3's bandwidth extension if it has that."""

    name, label = "vocoder", "LTX-2 vocoder"
    rules: ClassVar[Rules] = [
        (r"^vocoder\.", ""),
        (r"\bups\.", "upsamplers."),
        (r"\bresblocks\.", "resnets."),
        (r"\bconv_pre\.", "conv_in."),
        (r"\b(conv|act)_post\.", r"\1_out."),
        (r"\.downsample\.lowpass\.", ".downsample."),
    ]
    to_original: ClassVar[Rules] = [
        (r"\bupsamplers\.", "ups."),
        (r"\bresnets\.", "resblocks."),
        (r"\bconv_in\.", "conv_pre."),
        (r"\b(conv|act)_out\.", r"\1_post."),
        (r"\.downsample\.", ".downsample.lowpass."),
        (r"^", "vocoder."),
    ]

    def _config(self, shapes: Shapes) -> dict[str, Any]:
        if "bwe_generator.conv_in.weight" not in shapes:
            return {"hidden_channels": shapes["conv_in.weight"][0]}
        return {
            "hidden_channels": shapes["vocoder.conv_in.weight"][0],
            "bwe_hidden_channels": shapes["bwe_generator.conv_in.weight"][0],
        }


class GemmaPart(_InFile):
    """The language model in 2.5's text encoder file, without its parts for pictures and sound."""

    name, label = "text_encoder", "Gemma 4"
    rules: ClassVar[Rules] = [
        (r"^model\.(layers|embed_tokens|norm)\.", r"model.language_model.\1.")
    ]
    tied: ClassVar[dict[str, str]] = {"model.language_model.embed_tokens.weight": "lm_head.weight"}

    def owns(self, name: str) -> bool:
        return renamed(name, self.rules).startswith("model.language_model.")

    def vocabulary(self) -> Path:
        """Unpack the tokenizer, which the file holds as bytes, into the cache."""
        file = self.repository.file()
        texts = {name: text.encode() for name, text in read_metadata(file).items()}
        for name, tensor in read_weights([file], lambda name: "tokenizer" in name):
            texts[name.removeprefix("hf_asset__")] = tensor.numpy().tobytes()
        if not texts.keys() >= {"tokenizer_json", "tokenizer_config.json"}:
            raise self.repository.error("holds no tokenizer: use Lightricks' own file")
        vocabulary, settings = texts["tokenizer_json"], texts["tokenizer_config.json"]
        folder = cache_dir("tokenizers") / digest_of(checksum_of(vocabulary), settings)
        for name, data in [("tokenizer_config.json", settings), ("tokenizer.json", vocabulary)]:
            if not (folder / name).exists():
                write_bytes(folder / name, data)
        return folder / "tokenizer.json"

    def _config(self, shapes: Shapes) -> dict[str, Any]:
        if not (config := self._from_metadata("gemma_config")):
            raise self.repository.error(
                "is not LTX-2.5's text encoder, the only one that comes as a file: give the folder "
                "of Gemma, or a pipeline that has it"
            )
        return config | {"vision_config": None, "audio_config": None}


PARTS: dict[str, type[_InFile]] = {part.name: part for part in _InFile.__subclasses__()}


def adapted_name(name: str) -> str:
    """Return the diffusers name of a tensor in a LoRA file. kohya writes underscores for dots."""
    if kohya := re.fullmatch(r"lora_unet_(?:model_)?(transformer_blocks_.*)\.(\w+)", name):
        path = re.sub(r"_(?=\d)|(?<=\d)_|(?<=_attn)_|(?<=ff)_", ".", kohya[1])
        name = f"{path}.{kohya[2]}"
    return renamed(name, TransformerPart.rules)


def connectors_name(name: str) -> str | None:
    """Return the diffusers name of a LoRA's tensor if it is for the connectors, and else None."""
    if name.startswith("connectors.") or "_embeddings_connector." in name or is_projection(name):
        return renamed(name.removeprefix("connectors."), ConnectorsPart.rules)
    return None


def is_projection(name: str) -> bool:
    """Return whether a stored tensor is of the layer between Gemma and the connectors."""
    return name.startswith("text_embedding_projection.")


def _if_odd(number: str, text: str) -> str:
    return text if int(number) % 2 else ""
