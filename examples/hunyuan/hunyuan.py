"""HunyuanVideo 1.5 at nano size, as a videodit family that lives outside the package.

The transformer is diffusers' own class. Its video and text tokens attend to each other jointly,
under a padding mask, and it takes the embeddings of two text encoders.
"""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from diffusers.models.embeddings import apply_rotary_emb
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from videodit import UserError
from videodit.extend import (
    Codec,
    Compute,
    Conditions,
    CosineCodec,
    Family,
    Geometry,
    HashedText,
    Inputs,
    LatentFormat,
    Latents,
    Mesh,
    MeshShape,
    TextEncoder,
    TextTensor,
    TokenSplit,
    Weights,
    attention,
    build_on_meta,
    build_random,
    check_sizes,
    on_split_tokens,
    project,
)

TEXT_TOKENS, TEXT_WIDTH = 16, 64  # those of HashedText
GLYPH_TOKENS, GLYPH_WIDTH = 12, 8
IMAGE_WIDTH = 8
FORMAT = LatentFormat(
    channels=160,
    frames_per_latent=4,
    pixels_per_latent=16,
    text_tokens=TEXT_TOKENS,
    text_width=TEXT_WIDTH,
    extra_text=(
        TextTensor("text_mask", (TEXT_TOKENS,), "bool"),
        TextTensor("glyphs", (GLYPH_TOKENS, GLYPH_WIDTH)),
        TextTensor("glyph_mask", (GLYPH_TOKENS,), "bool"),
    ),
)

# Anchored to the main blocks, since the text refiner's have layers of the same names.
BLOCK = r"^transformer_blocks\.\d+\."
LINEARS = BLOCK + r"(attn|ff|ff_context)\."  # not the modulations


class Hunyuan(Family):
    """HunyuanVideo 1.5 for text to video, trained from scratch."""

    layer_sets: ClassVar[dict[str, str]] = {
        "all": LINEARS,
        "video": BLOCK + r"(attn\.to_([qkv]|out\.0)$|ff\.)",
    }
    self_attention: ClassVar[str | None] = BLOCK + "attn$"
    adapted_layers: ClassVar[str] = LINEARS

    layers: PositiveInt
    heads: PositiveInt
    head_dim: int = Field(gt=0, multiple_of=16)

    def check(self) -> None:
        if self.pretrained is not None:
            raise ValueError("this example loads no pretrained weights: remove model.pretrained")

    def geometry(self) -> Geometry:
        return Geometry("HunyuanVideo 1.5", FORMAT, frames_per_token=4, pixels_per_token=16)

    def inputs(self) -> Inputs:
        return Inputs(takes_prefix=False)  # all of its tokens share one timestep

    def build(self, expert: str) -> nn.Module:
        model = build_on_meta(self.transformer_config())
        for block in model.transformer_blocks:
            block.attn.set_processor(JointAttention())
        return model

    def initial_weights(self, expert: str, seed: int) -> Weights:
        model = build_random(self.transformer_config(), seed, expert)
        nn.init.zeros_(model.proj_out.weight)
        nn.init.zeros_(model.proj_out.bias)
        return model.state_dict().items()

    def blocks(self, model: Any) -> Sequence[nn.Module]:
        return list(model.transformer_blocks)

    def idle_part(self) -> str:
        """Name the image's embedder, and the last block's layers whose results only text gets."""
        text_only = r"attn\.(add_q_proj|norm_added_q|to_add_out)|ff_context"
        return rf"^image_embedder\.|^transformer_blocks\.{self.layers - 1}\.({text_only})"

    def velocity(
        self, model: nn.Module, latents: Latents, sigma: Tensor, conditions: Conditions
    ) -> Latents:
        video = latents["video"]
        # Zeros tell the model that it is given no frames (latents and a mask), and no image.
        no_frames = video.new_zeros(len(video), FORMAT.channels + 1, *video.shape[2:])
        (velocity,) = model(
            hidden_states=torch.cat([video, no_frames], dim=1),
            timestep=1000 * sigma,
            encoder_hidden_states=conditions["text"],
            encoder_attention_mask=conditions["text_mask"],
            encoder_hidden_states_2=conditions["glyphs"],
            encoder_attention_mask_2=conditions["glyph_mask"],
            image_embeds=video.new_zeros(len(video), 1, IMAGE_WIDTH),
            return_dict=False,
        )
        return {"video": velocity}

    def load_codec(self, compute: Compute) -> Codec:
        return CosineCodec(FORMAT)

    def load_text_encoder(self, compute: Compute) -> TextEncoder:
        return WordsAndGlyphs(compute.device)

    def encoder_ids(self) -> dict[str, str | None]:
        return {"codec": "hunyuan-nano-1", "text": "hunyuan-nano-1"}

    def check_split(self, shape: MeshShape, block_size: int) -> None:
        if shape.tensor > 1:
            raise UserError("hunyuan has no tensor parallelism: use strategy.ulysses or ring")
        check_sizes(self.heads, [], shape, block_size)

    def split(self, model: Any, mesh: Mesh) -> None:
        """Give each rank a stretch of the video's tokens, and all of the text's."""
        blocks = self.blocks(model)
        for block in model.transformer_blocks:
            attn, ff = block.attn, block.ff.net
            attn.set_processor(JointAttention(mesh))
            video_linears = [attn.to_q, attn.to_k, attn.to_v, attn.to_out[0], ff[0].proj, ff[2]]
            on_split_tokens(video_linears, mesh)
        blocks[0].register_forward_pre_hook(partial(take_own_tokens, mesh))
        blocks[-1].register_forward_hook(partial(join_tokens, mesh))

    def transformer_config(self) -> dict[str, Any]:
        side = 3 * self.head_dim // 8
        return {
            "_class_name": "HunyuanVideo15Transformer3DModel",
            "num_layers": self.layers,
            "num_refiner_layers": 1,
            "num_attention_heads": self.heads,
            "attention_head_dim": self.head_dim,
            "rope_axes_dim": [self.head_dim - 2 * side, side, side],
            "in_channels": 2 * FORMAT.channels + 1,
            "out_channels": FORMAT.channels,
            "text_embed_dim": TEXT_WIDTH,
            "text_embed_2_dim": GLYPH_WIDTH,
            "image_embed_dim": IMAGE_WIDTH,
            "task_type": "t2v",
        }


class JointAttention:
    """diffusers' attention processor, rewritten on videodit's `project` and `attention`."""

    def __init__(self, mesh: Mesh | None = None) -> None:
        self.mesh = mesh

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor],
    ) -> tuple[Tensor, Tensor]:
        video, text = hidden_states, encoder_hidden_states
        cos, sin = image_rotary_emb  # [video tokens, head width], of all ranks
        mask = F.pad(attention_mask, (len(cos), 0), value=True)[:, None, None]
        split = None
        if self.mesh is not None:
            split = TokenSplit(self.mesh, len(cos), whole=text.shape[1])
            cos, sin = split.own(cos[None])[0], split.own(sin[None])[0]

        def heads(x: Tensor, *layers: nn.Module) -> list[Tensor]:
            return [y.unflatten(2, (attn.heads, -1)) for y in project(x, *layers)]

        q, k, v = heads(video, attn.to_q, attn.to_k, attn.to_v)
        q = apply_rotary_emb(attn.norm_q(q), (cos, sin), sequence_dim=1)
        k = apply_rotary_emb(attn.norm_k(k), (cos, sin), sequence_dim=1)
        text_q, text_k, text_v = heads(text, attn.add_q_proj, attn.add_k_proj, attn.add_v_proj)
        q = torch.cat([q, attn.norm_added_q(text_q)], dim=1)
        k = torch.cat([k, attn.norm_added_k(text_k)], dim=1)
        v = torch.cat([v, text_v], dim=1)

        out = attention(q, k, v, mask, split, getattr(attn, "core", None)).flatten(2)
        video, text = out.split([video.shape[1], text.shape[1]], dim=1)
        return attn.to_out[0](video), attn.to_add_out(text)


def take_own_tokens(mesh: Mesh, block: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    video, *others = arguments
    return TokenSplit(mesh, video.shape[1]).own(video), *others


def join_tokens(mesh: Mesh, block: nn.Module, arguments: Any, outputs: Any) -> tuple[Any, ...]:
    (video, text), (cos, _) = outputs, arguments[-1]
    return TokenSplit(mesh, len(cos)).join(video), text


class WordsAndGlyphs:
    """Formulas in place of Qwen2.5-VL, which reads the caption, and ByT5, which spells quotes."""

    def __init__(self, device: torch.device) -> None:
        self.words, self.device = HashedText(device), device

    def encode(self, caption: str) -> Conditions:
        # The model averages over the caption's tokens, so even an empty caption needs one.
        text = self.words.encode(f"video {caption}")["text"]
        quoted = " ".join(re.findall(r'"(.*?)"', caption)).encode()[:GLYPH_TOKENS]
        codes = torch.tensor([list(quoted.ljust(GLYPH_TOKENS, b"\0"))], device=self.device)
        bits = codes[..., None] >> torch.arange(GLYPH_WIDTH, device=self.device) & 1
        return {
            "text": text,
            "text_mask": text.any(dim=-1),
            "glyphs": bits.float(),
            "glyph_mask": codes > 0,
        }
