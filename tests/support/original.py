"""A tiny pipeline rewritten in the layout and the tensor names of Wan's own repositories."""

import json
import re
import shutil

import torch
from safetensors.torch import save_file

_IMAGE = "condition_embedder.image_embedder"
_TRANSFORMER = {
    f"{_IMAGE}.norm1": "img_emb.proj.0", f"{_IMAGE}.ff.net.0.proj": "img_emb.proj.1",
    f"{_IMAGE}.ff.net.2": "img_emb.proj.3", f"{_IMAGE}.norm2": "img_emb.proj.4",
    f"{_IMAGE}.pos_embed": "img_emb.emb_pos", "condition_embedder.": "", "embedder.linear_1":
    "embedding.0", "embedder.linear_2": "embedding.2", "time_proj": "time_projection.1",
    "attn1": "self_attn", "attn2": "cross_attn", "to_out.0": "o", "to_": "", "add_k_proj": "k_img",
    "add_v_proj": "v_img", "norm_added_k": "norm_k_img", "net.0.proj": "0", "net.2": "2",
    "norm2": "norm3", ".scale_shift_table": ".modulation", "scale_shift_table": "head.modulation",
    ".proj_in": ".before_proj", ".proj_out": ".after_proj", "proj_out": "head.head",
}  # fmt: skip
_VAE = {
    ".norm1": ".residual.0", ".conv1": ".residual.2", ".norm2": ".residual.3",
    ".conv2": ".residual.6", "conv_shortcut": "shortcut", "post_quant_conv": "conv2",
    "quant_conv": "conv1", "conv_in": "conv1", "norm_out": "head.0", "conv_out": "head.2",
    "mid_block.resnets.0": "middle.0", "mid_block.attentions.0": "middle.1",
    "mid_block.resnets.1": "middle.2", "_blocks": "samples",
}  # fmt: skip
_TEXT = {
    "shared": "token_embedding", "encoder.final_layer_norm": "norm", "encoder.block": "blocks",
    "layer.0.SelfAttention.relative_attention_bias": "pos_embedding.embedding",
    "layer.0.SelfAttention": "attn", "layer.0.layer_norm": "norm1", "layer.1.layer_norm": "norm2",
    "layer.1.DenseReluDense": "ffn", "wi_0": "gate.0", "wi_1": "fc1", ".wo.": ".fc2.",
}  # fmt: skip
_CLIP = {
    "embeddings.class_embedding": "cls_embedding", "embeddings.position_embedding.weight":
    "pos_embedding", "embeddings.": "", "pre_layrnorm": "pre_norm", "post_layernorm": "post_norm",
    "encoder.layers": "transformer", "layer_norm": "norm", "self_attn": "attn", "out_proj": "proj",
    "fc1": "0", "fc2": "2",
}  # fmt: skip


def original_name(name, table=_TRANSFORMER):
    for ours, theirs in table.items():
        name = name.replace(ours, theirs)
    return name


def original_transformer(model):
    return {original_name(name): tensor for name, tensor in model.state_dict().items()}


def original_vae(vae):
    def rename(name):
        name = original_name(name, _VAE)
        if vae.config.is_residual:
            name = name.replace("downsampler", "resnets.2").replace("upsampler", "resnets.3")
            return name.replace("resnets", "upsamples" if "decoder" in name else "downsamples")
        name = name.replace("upsamplers.0", "resnets.3")
        return re.sub(r"(\d)\.resnets\.(\d)", lambda m: str(4 * int(m[1]) + int(m[2])), name)

    return {rename(name): tensor for name, tensor in vae.state_dict().items()}


def save_original(pipeline, source, folder):
    experts = {"": pipeline.transformer}
    if pipeline.transformer_2 is not None:
        experts = {"high_noise_model": experts[""], "low_noise_model": pipeline.transformer_2}
    for name, model in experts.items():
        (folder / name).mkdir(parents=True)
        (folder / name / "config.json").write_text(json.dumps({"dim": 32, "num_heads": 2}))
        save_file(
            original_transformer(model), folder / name / "diffusion_pytorch_model.safetensors"
        )
    version = "2.2" if pipeline.vae.config.is_residual else "2.1"
    torch.save(original_vae(pipeline.vae), folder / f"Wan{version}_VAE.pth")
    text = {original_name(n, _TEXT): p.data for n, p in pipeline.text_encoder.named_parameters()}
    torch.save(text, folder / "models_t5_umt5-xxl-enc-bf16.pth")
    shutil.copytree(source / "tokenizer", folder / "google" / "umt5-xxl")
    if clip := getattr(pipeline, "image_encoder", None):
        torch.save(_original_clip(clip), folder / "models_clip_open-clip-vit-huge-14.pth")
    return folder


def _original_clip(model):
    state = {f"visual.{original_name(n, _CLIP)}": t for n, t in model.state_dict().items()}
    for name in [name for name in state if "q_proj" in name]:
        thirds = [state.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        state[name.replace("q_proj", "to_qkv")] = torch.cat(thirds)
    state["visual.cls_embedding"] = state["visual.cls_embedding"][None, None]
    state["visual.pos_embedding"] = state["visual.pos_embedding"][None]
    return state | {"log_scale": torch.ones(()), "textual.norm.weight": torch.ones(3)}
