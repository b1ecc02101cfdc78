"""Calling an LTX-2 transformer, with its attention routed through the shared projections."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from videodit.core.batch import Conditions, Latents
from videodit.core.device import to_device
from videodit.models.attention import attention
from videodit.models.building import for_each_token, two_timesteps, with_clean_frames, wrapping
from videodit.parallel.context import TokenSplit
from videodit.parallel.mesh import Mesh
from videodit.parallel.tensor import rms_norm
from videodit.quant.linear import project

CrossTimestep = bool | Literal["gate"]
"""What the other branch's sigma modulates in audio-video attention: all, nothing or the gate."""

Rope = tuple[Tensor, Tensor]
VideoSide = Literal["both", "queries", "keys"] | None

VIDEO_SIDES: dict[str, VideoSide] = {
    "attn1": "both",
    "attn2": "queries",
    "audio_attn1": None,
    "audio_attn2": None,
    "audio_to_video_attn": "queries",
    "video_to_audio_attn": "keys",
}
"""A block's attention layers, and where each has the video's tokens, which ranks may split."""
_VIDEO_EMBEDDERS = ("time_embed", "av_cross_attn_video_scale_shift", "av_cross_attn_video_a2v_gate")


def velocity(
    model: Any,
    latents: Latents,
    sigma: Tensor,
    conditions: Conditions,
    cross_timestep: CrossTimestep,
) -> Latents:
    """Call the model, and return its velocity for the video and for any audio.

    Without audio latents, the audio is one token of zeros, which the video does not see.
    """
    batch, _, frames, height, width = latents["video"].shape
    video, by_token = with_clean_frames(latents["video"], sigma, conditions)
    lengths = [video.shape[2] - frames, frames] if "parallel" in conditions else [video.shape[2]]
    # On a GPU, diffusers would wait for the device twice in each call.
    grids = [model.rope.prepare_video_coords(batch, n, height, width, "cpu", 1) for n in lengths]
    coords = to_device(torch.cat(grids, dim=2), video.device)
    coords[:, 0] /= conditions["fps"].view(-1, 1, 1)  # its clock counts seconds
    if has_sound := "audio" in latents:
        audio, audio_text = latents["audio"], conditions["audio_text"]
        sounding = conditions["sounding"].view(-1, 1, 1)
    else:
        sounding = None
        audio = video.new_zeros(batch, 1, model.config.audio_in_channels)
        audio_text = video.new_zeros(batch, 1, text_widths(model.config)[1])
    keyframes = None
    if model.config.use_keyframes_abs_pos_embedding:  # 2.5 marks the video's own first frame
        keyframes = video.new_zeros(batch, video.shape[2], height * width)
        keyframes[:, sum(lengths[:-1])].fill_(1)
        keyframes = keyframes.view(batch, -1, 1)
    # Without clean frames all tokens have one sigma, and the three rules agree.
    only_gates = cross_timestep == "gate" and has_sound and by_token.ndim > 1
    embedders = [model.get_submodule(name) for name in _VIDEO_EMBEDDERS if by_token.ndim > 1]
    with (
        _gated_by(model, 1000 * sigma) if only_gates else nullcontext(),
        wrapping(embedders, _embed_once),
    ):
        # Timesteps stay fp32: bf16 would turn 999 into 1000.
        found, found_audio = model(
            hidden_states=video.flatten(2).transpose(1, 2),
            audio_hidden_states=audio,
            encoder_hidden_states=conditions["text"],
            audio_encoder_hidden_states=audio_text,
            timestep=1000 * by_token,
            audio_timestep=1000 * sigma,
            sigma=1000 * sigma,
            use_cross_timestep=bool(cross_timestep) and not only_gates,
            video_coords=coords,
            video_keyframes_mask=keyframes,
            audio_num_frames=audio.shape[1],
            isolate_modalities=not has_sound,
            audio_encoder_attention_mask=sounding,
            return_dict=False,
        )
    found = found.transpose(1, 2).unflatten(2, video.shape[2:])[:, :, -frames:]
    return {"video": found, "audio": found_audio} if has_sound else {"video": found}


def isolate_silent_samples(block: nn.Module) -> None:
    """Give a silent sample in a batch with sound the video that it would get with no audio branch.

    The model can isolate only a whole batch, and would then leave weights without a gradient on
    some ranks. It has no argument for the blocks' audio-to-video mask, so `velocity` sends that in
    the place of the audio's text mask, and this hook moves it.
    """
    parameters = inspect.signature(block.forward).parameters.values()
    hook = partial(_move_mask, {parameter.name: parameter.default for parameter in parameters})
    block.register_forward_pre_hook(hook, with_kwargs=True)


def skip_audio(block: nn.Module) -> None:
    """Have the audio's layers in a block compute nothing, so that they need no weights."""
    for name in ("audio_attn1", "audio_attn2", "audio_ff"):
        vars(block.get_submodule(name))["forward"] = _nothing


def set_processors(model: Any, mesh: Mesh) -> None:
    for block in model.transformer_blocks:
        for name, side in VIDEO_SIDES.items():
            getattr(block, name).set_processor(LTX2AttentionProcessor(side, mesh))


def text_widths(config: Any) -> tuple[int, int]:
    """Return the widths of the video's text embedding and of the audio's."""
    if config["use_prompt_embeddings"]:
        return config["caption_channels"], config["caption_channels"]
    return config["cross_attention_dim"], config["audio_cross_attention_dim"]


def block_flops(config: dict[str, Any], video: int, audio: int, text: int) -> tuple[int, int]:
    """Return the FLOPs of the linears, and of attention, for these three numbers of tokens."""
    width, audio_width = (
        config[f"{branch}num_attention_heads"] * config[f"{branch}attention_head_dim"]
        for branch in ("", "audio_")
    )

    linears = attention = 0
    branches = [(video, width), (audio, audio_width)] if audio else [(video, width)]
    for tokens, own in branches:
        linears += (14 * tokens + 2 * text) * own**2
        attention += 2 * tokens * (tokens + text) * own
    if audio:
        linears += 4 * (video * width + audio * audio_width) * audio_width
        attention += 4 * video * audio * audio_width
    return 2 * config["num_layers"] * linears, 2 * config["num_layers"] * attention


class LTX2AttentionProcessor:
    """Computes what diffusers' LTX-2 processor does, but for its mask and perturbed guidance."""

    def __init__(self, video_side: VideoSide, mesh: Mesh) -> None:
        self._side, self._mesh = video_side if mesh.context.size > 1 else None, mesh

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        query_rotary_emb: Rope | None = None,
        key_rotary_emb: Rope | None = None,
        perturbation_mask: None = None,
        all_perturbed: bool = False,
    ) -> Tensor:
        """Attend. `attention_mask` is [B, 1, 1], and false for a sample that must get zeros."""
        x, context, group = hidden_states, encoder_hidden_states, self._mesh.tensor
        if group.size > 1:
            x, context = group.fan_out(x), context if context is None else group.fan_out(context)
        if context is None:
            q, k, v = project(x, attn.to_q, attn.to_k, attn.to_v)
        else:
            q, (k, v) = attn.to_q(x), project(context, attn.to_k, attn.to_v)
        q, k = rms_norm(q, attn.norm_q, group), rms_norm(k, attn.norm_k, group)
        split = None
        if query_rotary_emb is not None:
            ropes = query_rotary_emb, key_rotary_emb or query_rotary_emb
            # From [B, heads, tokens, half a head] to [B, tokens, own heads, half a head].
            own = [t.chunk(group.size, 1)[group.rank].transpose(1, 2) for r in ropes for t in r]
            rope, key_rope = (own[0], own[1]), (own[2], own[3])
            # The tables have all the tokens, and so tell how many there are.
            if self._side == "keys":
                k, v = map(TokenSplit(self._mesh, key_rope[0].shape[1]).join, (k, v))
            elif self._side is not None:
                tokens = TokenSplit(self._mesh, rope[0].shape[1])
                rope = tokens.own(rope[0]), tokens.own(rope[1])
                key_rope, split = (rope, tokens) if self._side == "both" else (key_rope, None)
            q, k = _rotate(q, rope), _rotate(k, key_rope)
        q, k, v = (t.unflatten(2, (-1, attn.head_dim)) for t in (q, k, v))
        out = attention(q, k, v, None, split, getattr(attn, "core", None))
        if attn.to_gate_logits is not None:
            out = out * (2 * attn.to_gate_logits(x).sigmoid())[..., None]
        out = attn.to_out[0](out.flatten(2))
        return out if attention_mask is None else out * attention_mask


def _gated_by(model: Any, audio_timestep: Tensor) -> AbstractContextManager[object]:
    """Have the gate of the video's attention to sound go by the sound's timestep, in the context.

    diffusers gives the gate whichever timestep the scale and shift have. Lightricks' code gives
    those each token's own, and the gate the other branch's.
    """
    config = model.config
    factor = config.cross_attn_timestep_scale_multiplier / config.timestep_scale_multiplier
    gate = model.av_cross_attn_video_a2v_gate
    return gate.register_forward_pre_hook(lambda *_: (audio_timestep * factor,))


def _embed_once(
    embed: Callable[..., Any], timestep: Tensor, batch_size: int, **options: Any
) -> tuple[Tensor, ...]:
    """Embed a sample's two timesteps, where diffusers would embed that of every token."""
    by_token = timestep.view(batch_size, -1)
    embedded = embed(two_timesteps(by_token), batch_size=batch_size, **options)
    return tuple(for_each_token(each, by_token).flatten(0, 1) for each in embedded)


def _nothing(hidden_states: Tensor, **others: Any) -> Tensor:
    return torch.zeros_like(hidden_states)


def _move_mask(defaults: dict[str, Any], block: nn.Module, args: Any, kwargs: Any) -> Any:
    given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    sounding = given["audio_encoder_attention_mask"]
    given |= {"a2v_cross_attention_mask": sounding, "audio_encoder_attention_mask": None}
    return tuple(given.values()), {}  # DeepSpeed sees only positional arguments


def _rotate(x: Tensor, rope: Rope) -> Tensor:
    """Apply the rotary embedding in fp32. A head's two halves are the real and imaginary parts."""
    cos, sin = rope
    real, imaginary = x.float().unflatten(2, (cos.shape[2], 2, -1)).unbind(3)
    turned = torch.stack([real * cos - imaginary * sin, imaginary * cos + real * sin], dim=3)
    return turned.flatten(2).to(x.dtype)
