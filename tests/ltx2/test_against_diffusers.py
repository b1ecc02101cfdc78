"""A tiny pipeline in the real layout, through our code and through stock diffusers."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, LTX2ImageToVideoPipeline
from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

import videodit
from tests.support.ltx2 import SHORT, stock_ltx2
from tests.support.models import FP32, denoiser, first_clips
from tests.support.sounds import write_mixed
from videodit.cli.main import main
from videodit.core.batch import Batch, to_model_range
from videodit.core.flow import shift_for
from videodit.core.seeding import Slot
from videodit.models.encoders import Encoders
from videodit.sampling import Guidance, sample, sigma_schedule

VERSIONS = ["2.0", pytest.param("2.3", marks=pytest.mark.ci)]
SIZE = {"num_frames": 9, "height": 64, "width": 96, "frame_rate": 16}
ONLY_CFG = {"stg_scale": 0, "audio_stg_scale": 0, "modality_scale": 1, "audio_modality_scale": 1}
ONLY_CFG |= {"guidance_rescale": 0, "audio_guidance_rescale": 0}


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


def packed(video):
    return video.flatten(2).transpose(1, 2)


@pytest.fixture
def settings(tiny_ltx2, tmp_path):
    data = [f"data.train={write_mixed(tmp_path / 'clips')}", "data.height=64", "data.width=96"]
    return lambda version: ["model=ltx2", f"model.pretrained={tiny_ltx2(version)}", *SHORT, *data]


@pytest.mark.parametrize("version", VERSIONS)
@torch.no_grad()
def test_latents_and_embeddings(tiny_ltx2, settings, version):
    stock, ((clip, encoded),) = stock_ltx2(tiny_ltx2(version)), first_clips(1, *settings(version))
    raw = stock.vae.encode(to_model_range(clip.pixels)).latent_dist.mode()
    video = stock._normalize_latents(raw, stock.vae.latents_mean, stock.vae.latents_std)
    close(encoded.latents["video"], video)

    filters = mel_filter_bank(513, 64, 0, 8000, 16_000, norm="slaney", mel_scale="slaney")
    options = {"power": 1.0, "mel_filters": filters, "mel_floor": 1e-5, "log_mel": "log"}
    hann, channels = window_function(1024), clip.sound.samples.numpy()
    mel = np.stack([spectrogram(channel, hann, 1024, 160, **options).T for channel in channels])
    raw = stock._pack_audio_latents(
        stock.audio_vae.encode(torch.tensor(mel)[None]).latent_dist.mode()
    )
    statistics = stock.audio_vae.latents_mean, stock.audio_vae.latents_std
    audio = stock._normalize_audio_latents(raw, *statistics)[:, : round(9 / 16 * 25)]
    torch.testing.assert_close(encoded.latents["audio"], audio, atol=5e-3, rtol=0)

    text, audio_text, mask = stock.connectors(*stock.encode_prompt(clip.caption, None, False)[:2])
    close(encoded.conditions["text"], text)
    close(encoded.conditions["audio_text"], audio_text)
    assert mask.all()


@pytest.mark.parametrize("version", VERSIONS)
@torch.no_grad()
def test_velocities_with_sound_without_it_and_with_both_in_one_batch(tiny_ltx2, settings, version):
    stock, sigma = stock_ltx2(tiny_ltx2(version)).transformer, torch.tensor([0.999, 0.3])
    clips = [encoded for _, encoded in first_clips(2, *settings(version))]
    batch = Batch.collate([Slot(0, 0, 0), Slot(0, 0, 1)], clips)
    assert batch.conditions["sounding"].tolist() == [True, False]
    noise, text = batch.noise(), [batch.conditions[key] for key in ("text", "audio_text")]
    joint, isolated = (
        stock(
            packed(noise["video"]), noise["audio"], *text, 1000 * sigma, sigma=1000 * sigma, fps=16,
            num_frames=2, height=2, width=3, audio_num_frames=14, isolate_modalities=isolate,
        )
        for isolate in (False, True)
    )  # fmt: skip
    assert (joint.sample - isolated.sample).abs().max() > 0.01
    model = denoiser(*settings(version))
    found = model("transformer", noise, sigma, batch.conditions)
    close(packed(found["video"]), torch.stack([joint.sample[0], isolated.sample[1]]))
    close(found["audio"][0], joint.audio_sample[0])
    alone = model("transformer", {"video": noise["video"]}, sigma, batch.conditions)
    close(packed(alone["video"]), isolated.sample)


@pytest.mark.parametrize(
    ("version", "task", "variant"),
    [
        ("2.0", "t2v", "pretrained"),
        ("2.0", "i2v", "distilled"),
        pytest.param("2.3", "t2v", "distilled", marks=pytest.mark.ci),
        pytest.param("2.3", "i2v", "pretrained", marks=pytest.mark.ci),
    ],
)
def test_sampled_video_and_sound(tiny_ltx2, settings, version, task, variant):
    overrides = [*settings(version), f"task={task}", f"model.variant={variant}"]
    overrides.append(f"validation.steps={8 if variant == 'distilled' else 3}")
    overrides.append(f"model.cross_timestep={version == '2.3'}")
    overrides += ["validation.shift=tokens"] * (variant == "pretrained")  # diffusers' rule
    config, ((clip, encoded),) = videodit.compose(overrides), first_clips(1, *overrides)
    encoders, chosen = Encoders(config.model, FP32), config.validation
    noise = {modality: torch.randn_like(x) for modality, x in encoded.latents.items()}
    sigmas = sigma_schedule(
        chosen.sigmas or chosen.steps, shift_for(chosen.shift, 12), chosen.last_sigma
    )
    audio_guidance = {"audio": chosen.audio_guidance or chosen.guidance}
    guidance = Guidance(chosen.guidance, encoders.text.encode(""), by_modality=audio_guidance)
    found = sample(denoiser(*overrides), noise, encoded.conditions, sigmas, guidance)

    stock, options = stock_ltx2(tiny_ltx2(version)), {"num_inference_steps": 3}
    start = stock._denormalize_latents(
        noise["video"], stock.vae.latents_mean, stock.vae.latents_std
    )
    if task == "i2v":
        stock = stock_ltx2(tiny_ltx2(version), LTX2ImageToVideoPipeline)
        first = stock.vae.encode(to_model_range(clip.pixels[:1])).latent_dist.mode()
        start = torch.cat([first, start], dim=2)
    if variant == "distilled":
        stock.scheduler = FlowMatchEulerDiscreteScheduler()
        options = {"sigmas": DISTILLED_SIGMA_VALUES, "guidance_scale": 1, "audio_guidance_scale": 1}
    audio = noise["audio"] * stock.audio_vae.latents_std + stock.audio_vae.latents_mean
    expected = stock(
        prompt=clip.caption, latents=start, audio_latents=audio, output_type="pt",
        use_cross_timestep=version == "2.3", **SIZE | ONLY_CFG | options,
    )  # fmt: skip
    video = encoders.codec.decode(config.task.video(found, encoded.conditions))
    close((video.transpose(1, 2) / 2 + 0.5).clamp(0, 1), expected.frames)
    sound = encoders.sound.decode(found["audio"])
    close(sound.samples[None], expected.audio)
    assert sound.rate == {"2.0": 24_000, "2.3": 48_000}[version]


@pytest.mark.ci
def test_the_card_of_a_video_only_model_makes_the_stock_pipeline_sample_as_we_do(
    tiny_ltx2, settings
):
    silent = ["model.audio=false", "validation.guidance=1", "validation.shift=tokens"]
    overrides = [*settings("2.0"), *silent, "validation.steps=3"]
    assert main(["export", str(tiny_ltx2("2.0")), "out", "--transformer-only", *silent]) == 0
    (code,) = re.findall(r"```python\n(pipeline\..*?)```", Path("out/README.md").read_text(), re.S)
    ((clip, encoded),) = first_clips(1, *overrides)
    noise = torch.randn_like(encoded.latents["video"])
    sigmas = sigma_schedule(3, shift_for("tokens", 12), 0.1)
    found = sample(denoiser(*overrides), {"video": noise}, encoded.conditions, sigmas)

    stock = stock_ltx2(tiny_ltx2("2.0"))
    exec(code, {"pipeline": stock})
    statistics = stock.vae.latents_mean, stock.vae.latents_std
    expected = stock(
        prompt=clip.caption, latents=stock._denormalize_latents(noise, *statistics),
        num_inference_steps=3, guidance_scale=1, audio_guidance_scale=1, output_type="latent",
        **SIZE | ONLY_CFG,
    )  # fmt: skip
    close(stock._denormalize_latents(found["video"], *statistics), expected.frames)
