"""A pretrained model's encoders, velocity and sample, through videodit and through stock diffusers.

It is the first stage of `make real-check`. Only one of the two holds the model at a time.
"""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import videodit
from videodit.core.batch import Clip, to_model_range, to_pixels
from videodit.core.device import Compute
from videodit.data.encoder import SampleEncoder
from videodit.inference.generation import Video
from videodit.media.demo import draw_demo
from videodit.sampling import Guidance, sample, sigma_schedule

PROMPT = "A red hot-air balloon drifts over a mountain lake at sunset, and the camera follows it."
NEGATIVE, GUIDANCE, SIGMA = "blurry, a still picture", 4.0, 0.6
SIGMAS = sigma_schedule(10, shift=5.0)
Found = dict[str, Tensor]


def errors(model: str, overrides: Sequence[str], out: Path) -> list[dict[str, Any]]:
    """Return each relative error with its limit, and write both samples in `out`."""
    ours = videodit.load(model, overrides)
    config, compute = ours.config, ours.compute
    noise, found = _through_videodit(ours)
    ours.unload()
    gc.collect()
    expected = _through_diffusers(config, compute, noise)
    for name, own in (("videodit", found), ("diffusers", expected)):
        Video(to_pixels(own["sample"]), config.data.fps).save(out / f"{name}.mp4")
    # bf16's rounding differs between the two, and the sampler's steps add it up.
    limits = (5e-2, 0.3) if compute.dtype == torch.bfloat16 else (1e-3, 1e-2)
    return [
        {
            "name": name,
            "error": float((found[name] - wanted).norm() / wanted.norm()),
            "limit": limits[name == "sample"],
        }
        for name, wanted in expected.items()
    ]


@torch.no_grad()
def _through_videodit(model: videodit.Model) -> tuple[Found, Found]:
    shape, device = model.config.data.shape, model.compute.device
    encoder = SampleEncoder(model.config.data_settings, model.compute, [])
    clip = encoder.encode(Clip("demo", PROMPT, shape, draw_demo(shape))).to(device)
    conditions, negative = dict(clip.conditions), encoder.embed(NEGATIVE)
    encoder.encoders.release("text")
    if "sounding" in conditions:  # diffusers always makes sound
        conditions["sounding"] = torch.ones_like(conditions["sounding"])
    source, denoiser = torch.Generator().manual_seed(0), model.denoiser
    noise = {name: torch.randn(x.shape, generator=source) for name, x in clip.latents.items()}
    start = {name: x.to(device) for name, x in noise.items()}
    sigma = model.compute.tensor([SIGMA])
    velocity = denoiser(denoiser.expert_at(SIGMA), start, sigma, conditions)["video"]
    latents = sample(denoiser, start, conditions, SIGMAS, Guidance(GUIDANCE, negative))
    video = encoder.encoders.codec.decode(latents["video"]).clamp(-1, 1)
    found = {"text": conditions["text"], "latents": clip.latents["video"], "velocity": velocity}
    return noise, _on_host(found | {"sample": video})


@torch.no_grad()
def _through_diffusers(config: videodit.Config, compute: Compute, noise: Found) -> Found:
    from diffusers import DiffusionPipeline, FlowMatchEulerDiscreteScheduler

    is_wan, shape = config.model.family == "wan", config.data.shape
    stock = DiffusionPipeline.from_pretrained(
        config.model.pretrained,
        revision=getattr(config.model, "revision", None),
        dtype={"default": compute.dtype} | ({"vae": torch.float32} if is_wan else {}),
        use_safetensors=True,
    )
    stock.set_progress_bar_config(disable=True)
    if compute.device.type == "cuda":
        stock.enable_model_cpu_offload()

    class OurSteps(FlowMatchEulerDiscreteScheduler):  # type: ignore[misc]
        def set_timesteps(self, *_: Any, sigmas: Any = None, device: Any = None, **__: Any) -> None:
            super().set_timesteps(sigmas=SIGMAS[:-1], device=device)

    stock.scheduler = OurSteps()
    noise = {name: x.to(compute.device) for name, x in noise.items()}
    pixels = to_model_range(draw_demo(shape)).to(compute.device, stock.vae.dtype)
    raw = stock.vae.encode(pixels).latent_dist.mode().float()
    timestep = compute.tensor([1000 * SIGMA])
    found, options = (_wan if is_wan else _ltx2)(stock, config, raw, noise, timestep)
    stock.maybe_free_model_hooks()
    frames = stock(
        prompt=PROMPT, negative_prompt=NEGATIVE, guidance_scale=GUIDANCE, output_type="pt",
        num_frames=shape.frames, height=shape.height, width=shape.width,
        num_inference_steps=len(SIGMAS) - 1, **options,
    ).frames  # fmt: skip
    return _on_host(found | {"sample": frames.transpose(1, 2) * 2 - 1})


def _wan(
    stock: Any, config: Any, raw: Tensor, noise: Found, timestep: Tensor
) -> tuple[Found, dict[str, Any]]:
    """Return what the stock parts give, and the pipeline's further arguments."""
    text, _ = stock.encode_prompt(PROMPT, None, False, max_sequence_length=512)
    mean, std = (
        raw.new_tensor(stock.vae.config[f"latents_{key}"]).view(1, -1, 1, 1, 1)
        for key in ("mean", "std")
    )
    is_late = (stock.config.boundary_ratio or 0) > SIGMA
    model = stock.transformer_2 if is_late else stock.transformer
    velocity = model(noise["video"].to(text.dtype), timestep, text).sample
    found = {"text": text, "latents": (raw - mean) / std, "velocity": velocity}
    return found, {"latents": noise["video"]}


def _ltx2(
    stock: Any, config: Any, raw: Tensor, noise: Found, timestep: Tensor
) -> tuple[Found, dict[str, Any]]:
    text, audio_text, _ = stock.connectors(*stock.encode_prompt(PROMPT, None, False)[:2])
    video, audio, (_, _, frames, height, width) = noise["video"], noise["audio"], raw.shape
    packed = stock.transformer(
        video.flatten(2).transpose(1, 2).to(text.dtype), audio.to(text.dtype), text, audio_text,
        timestep, sigma=timestep, fps=config.data.fps, num_frames=frames, height=height,
        width=width, audio_num_frames=audio.shape[1],
    ).sample  # fmt: skip
    statistics, of_sound = (stock.vae.latents_mean, stock.vae.latents_std), stock.audio_vae
    found = {
        "text": text,
        "latents": stock._normalize_latents(raw, *statistics),
        "velocity": packed.transpose(1, 2).view_as(video),
    }
    only_guidance = {"stg_scale": 0, "modality_scale": 1, "guidance_rescale": 0}
    return found, {
        "latents": stock._denormalize_latents(video, *statistics),
        "audio_latents": audio * of_sound.latents_std.to(audio) + of_sound.latents_mean.to(audio),
        "frame_rate": config.data.fps,
        "audio_guidance_scale": GUIDANCE,
        **only_guidance,
        **{f"audio_{key}": value for key, value in only_guidance.items()},
    }


def _on_host(found: Found) -> Found:
    return {name: x.float().cpu() for name, x in found.items()}
