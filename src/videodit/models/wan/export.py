"""What other programs need to know of a Wan: its released kind, and its ComfyUI workflow."""

from videodit.models.family import Inputs, KnownAs
from videodit.models.parts import Rules
from videodit.models.workflow import Workflow

TEXT_ENCODER, CLIP_VISION = "umt5_xxl_fp8_e4m3fn_scaled.safetensors", "clip_vision_h.safetensors"
ENGINE_NAMES: dict[str, Rules] = {
    "vLLM-Omni": [(r"ffn\.net\.", "ffn.net_"), (r"\.to_out\.0", ".to_out")],
    "TensorRT-LLM": [
        (r"attn1\.to_[qkv]$", "attn1.qkv_proj"),
        (r"ffn\.net\.0\.proj$", "ffn.up_proj"),
        (r"ffn\.net\.2$", "ffn.down_proj"),
    ],
}


def known_as(inputs: Inputs, has_two_experts: bool, is_large: bool) -> KnownAs:
    """Return the release whose settings an engine should take."""
    size = "14B" if is_large else "1.3B"
    if inputs.control_branch:
        kind, name = "VACE", f"Wan2.1-VACE-{size}"
    elif inputs.frames == "prefix":
        kind, name = "TI2V", "Wan2.2-TI2V-5B"
    elif inputs.images == 2:
        kind, name = "FLF2V", "Wan2.1-FLF2V-14B-720P"
    elif inputs.frames:
        kind, name = "I2V", "Wan2.2-I2V-A14B" if has_two_experts else "Wan2.1-I2V-14B-480P"
    else:
        kind, name = "T2V", "Wan2.2-T2V-A14B" if has_two_experts else f"Wan2.1-T2V-{size}"
    return KnownAs(f"Wan {kind}", f"Wan-AI/{name}-Diffusers")


def vae_file(inputs: Inputs) -> str:
    return f"{'wan2.2' if inputs.frames == 'prefix' else 'wan_2.1'}_vae.safetensors"


def fill_workflow(graph: Workflow, inputs: Inputs) -> None:
    """Add the nodes that sample a Wan with these inputs."""
    files = (stretch.file for stretch in graph.stretches)
    models = [graph.add("UNETLoader", unet_name=file, weight_dtype="default") for file in files]
    prompts = graph.prompts(graph.add("CLIPLoader", clip_name=TEXT_ENCODER, type="wan"))
    vae = graph.add("VAELoader", vae_name=vae_file(inputs))
    ends = {"i2v": ["start"], "flf2v": ["start", "end"]}.get(graph.task, [])
    given = {f"{end}_image": graph.add("LoadImage", image=f"{end}.png") for end in ends}
    if inputs.images:
        clip = graph.add("CLIPVisionLoader", clip_name=CLIP_VISION)
        for key, image in list(given.items()):
            name = f"clip_vision_{key if ends[1:] else 'output'}"
            given[name] = graph.add("CLIPVisionEncode", clip_vision=clip, image=image, crop="none")

    if inputs.is_plain and inputs.frames:
        latent = graph.add("Wan22ImageToVideoLatent", vae=vae, **graph.size, **given)
    elif inputs.is_plain:
        latent = graph.add("EmptyHunyuanLatentVideo", **graph.size)
    else:
        kind, more = "WanFirstLastFrameToVideo" if ends[1:] else "WanImageToVideo", {}
        if inputs.control_branch:
            video = graph.add("LoadVideo", file="control.mp4")
            given["control_video"] = graph.add("GetVideoComponents", video=video)
            kind, more = "WanVaceToVideo", {"strength": 1.0}
        node = graph.add(kind, vae=vae, **prompts, **graph.size, **given, **more)
        prompts, latent = {"positive": node, "negative": node.at(1)}, node.at(2)
    graph.save(graph.sample(models, prompts, latent), vae)
