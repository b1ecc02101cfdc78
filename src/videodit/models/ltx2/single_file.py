"""The models in Lightricks' files: one for all but Gemma, or from 2.5 on one for each part."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from videodit.files.atomic import write_bytes
from videodit.files.cache import cache_dir
from videodit.files.checksums import checksum_of, digest_of
from videodit.files.tensor_files import checksum
from videodit.models.ltx2 import released, state_dict_adapter
from videodit.models.parts import RenamedPart, Shapes, count_of, digest_once, renamed
from videodit.models.repository import Repository
from videodit.models.weight_files import read_metadata, read_weights

_GEMMA_WIDTH = 3840


def is_projection(name: str) -> bool:
    """Return whether a stored tensor is of the layer between Gemma and the connectors."""
    return name.startswith("text_embedding_projection.")


class _InFile(RenamedPart):
    name: ClassVar[str]

    def files(self) -> list[Path]:
        return [self.repository.file()]

    def owns(self, name: str) -> bool:
        return state_dict_adapter.part_of(name) == self.name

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


class Transformer(_InFile):
    """The transformer in a single file, of any version."""

    name, label, rules = "transformer", "LTX-2 transformer", state_dict_adapter.TRANSFORMER

    def _config(self, shapes: Shapes) -> dict[str, Any]:
        is_later = "transformer_blocks.0.prompt_scale_shift_table" in shapes
        config, stated = (
            released.TRANSFORMER_23 if is_later else released.TRANSFORMER,
            self._stated(),
        )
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


class Connectors(_InFile):
    """The text connectors in a single file, which turn Gemma's layers into each branch's text."""

    name, label, rules = "connectors", "LTX-2 text connectors", state_dict_adapter.CONNECTORS

    def __init__(self, repository: Repository, folder: str, gemma: "Gemma | None" = None) -> None:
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


class VAE(_InFile):
    """The video VAE in a single file."""

    name, label, rules = "vae", "convolutional LTX-2 VAE", state_dict_adapter.VAE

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


class AudioVAE(_InFile):
    """The audio VAE in a single file."""

    name, label, rules = "audio_vae", "LTX-2 audio VAE", state_dict_adapter.AUDIO_VAE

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


class Vocoder(_InFile):
    """The vocoder in a single file, with 2.3's bandwidth extension if it has that."""

    name, label, rules = "vocoder", "LTX-2 vocoder", state_dict_adapter.VOCODER

    def _config(self, shapes: Shapes) -> dict[str, Any]:
        if "bwe_generator.conv_in.weight" not in shapes:
            return {"hidden_channels": shapes["conv_in.weight"][0]}
        return {
            "hidden_channels": shapes["vocoder.conv_in.weight"][0],
            "bwe_hidden_channels": shapes["bwe_generator.conv_in.weight"][0],
        }


class Gemma(_InFile):
    """The language model in 2.5's text encoder file, without its parts for pictures and sound."""

    name, label, rules = "text_encoder", "Gemma 4", state_dict_adapter.GEMMA

    def owns(self, name: str) -> bool:
        return renamed(name, self.rules).startswith("model.language_model.")

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in super().weights():
            yield name, tensor
            if name == "model.language_model.embed_tokens.weight":
                yield "lm_head.weight", tensor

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


PARTS: dict[str, type[_InFile]] = {
    part.name: part for part in (Transformer, Connectors, VAE, AudioVAE, Vocoder, Gemma)
}
