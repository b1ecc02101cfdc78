"""How LTX-2 is split over the ranks that share a sample.

Context parallelism splits only the video's tokens. The audio has few, and every rank has them all.
"""

from typing import Any

from torch import nn

from videodit.models.ltx2.forward import VIDEO_SIDES, set_processors
from videodit.models.splitting import (
    attended_by_split_tokens,
    on_split_tokens,
    split_feed_forward,
    split_weights,
)
from videodit.parallel.context import TokenSplit
from videodit.parallel.mesh import Mesh


def split_model(model: Any, mesh: Mesh) -> None:
    """Split each block's weights, and the video's tokens from the model's input to its output."""
    set_processors(model, mesh)
    for block in model.transformer_blocks:
        for name, side in VIDEO_SIDES.items():
            attn = getattr(block, name)
            queries = [layer for layer in (attn.to_q, attn.to_gate_logits) if layer is not None]
            keys, out = [attn.to_k, attn.to_v], attn.to_out[0]
            if side in ("both", "queries"):
                on_split_tokens([*queries, out], mesh)
            if side in ("both", "keys"):
                on_split_tokens(keys, mesh)
            split_weights([*queries, *keys], [out], [attn.norm_q, attn.norm_k], mesh.tensor)
        on_split_tokens([block.ff.net[0].proj, block.ff.net[2]], mesh)
        for feed_forward in (block.ff, block.audio_ff):
            split_feed_forward(feed_forward, mesh.tensor)
        attended_by_split_tokens([block.attn2.to_k, block.attn2.to_v], mesh)
        # So that the audio has its whole gradient on every rank, as `TokenSplit.join` expects of
        # what comes after it.
        a2v = block.audio_to_video_attn
        attended_by_split_tokens([a2v.to_k, a2v.to_v], mesh, always=True)
    if mesh.context.size == 1:
        return

    # The positions stay whole, and so tell how many tokens there are.
    def take_own(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        split = TokenSplit(mesh, kwargs["video_coords"].shape[2])
        keys = ("hidden_states", "timestep", "video_keyframes_mask")
        by_token = (key for key in keys if kwargs[key] is not None and kwargs[key].ndim > 1)
        return args, kwargs | {key: split.own(kwargs[key]) for key in by_token}

    def join(model: nn.Module, args: Any, kwargs: dict[str, Any], outputs: Any) -> Any:
        return TokenSplit(mesh, kwargs["video_coords"].shape[2]).join(outputs[0]), outputs[1]

    on_split_tokens([model.get_submodule(name) for name in ("proj_in", "proj_out")], mesh)
    model.register_forward_pre_hook(take_own, with_kwargs=True)
    model.register_forward_hook(join, with_kwargs=True)
