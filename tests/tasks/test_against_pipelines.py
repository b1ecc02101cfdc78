"""Each task's conditions and its sampled video, beside those of the stock diffusers pipeline."""

from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import videodit
from tests.support.conditions import picture, write_dataset
from tests.support.models import FP32, denoiser, first_clips
from tests.support.pipelines import stock_pipeline
from videodit.models.encoders import Encoders
from videodit.sampling import Guidance, sample, sigma_schedule

SIZE = {"height": 32, "width": 64, "frames": 9}
VIDEO = [picture(n, 32, 64) for n in range(9)]
SIGMAS = [1.0, 0.8, 0.6, 0.4, 0.2]  # shifted, they are 1, 0.92, 0.82, 0.67 and 0.43
MASK = [
    np.pad(np.full((16, 24, 3), 255, np.uint8), ((n, 16 - n), (3, 37), (0, 0))) for n in range(9)
]


def images(pixels):
    return [Image.fromarray(np.asarray(frame)) for frame in pixels]


def run_stock(stock, noise, **inputs):
    """What each call of a transformer was given, and the result."""
    calls, set_timesteps = [], stock.scheduler.set_timesteps
    for model in filter(None, (stock.transformer, stock.transformer_2)):
        model.register_forward_pre_hook(lambda _, a, given: calls.append(given), with_kwargs=True)
    options = {"num_frames": 9, "guidance_scale": 4.0, "output_type": "pt"} | inputs
    with mock.patch.object(
        stock.scheduler, "set_timesteps", lambda *a, **k: set_timesteps(sigmas=SIGMAS)
    ):
        found = stock(
            prompt="a clip", negative_prompt="blur", height=32, width=64, latents=noise, **options
        )
    return calls, found.frames


class Ours:
    def __init__(self, folder, task, row):
        overrides = [f"model.pretrained={folder}", f"task={task}", f"data.train={row}"]
        overrides += [f"data.{key}={value}" for key, value in SIZE.items()]
        self.config, self.denoiser = videodit.compose(overrides), denoiser(*overrides)
        ((self.clip, encoded),) = first_clips(1, *overrides)
        self.conditions, self.noise = encoded.conditions, torch.randn_like(encoded.latents["video"])

    def video(self, **scales):
        encoders = Encoders(self.config.model, FP32)
        latents = self.latents(Guidance(4.0, encoders.text.encode("blur"), scales))
        video = encoders.codec.decode(self.config.task.video(latents, self.conditions))
        return video.transpose(1, 2) / 2 + 0.5

    def latents(self, guidance=None):
        sigmas = sigma_schedule(len(SIGMAS), shift=3.0)
        return sample(self.denoiser, {"video": self.noise}, self.conditions, sigmas, guidance)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "task"),
    [("i2v", "i2v"), ("flf2v", "flf2v"), ("i2v-a14b", "i2v"), ("i2v-a14b", "flf2v")],
)
def test_frames_as_channels(tiny, tmp_path, kind, task):
    ours = Ours(tiny(kind), task, write_dataset(tmp_path, [{"video": VIDEO}]))
    first, *_, last = images(ours.clip.pixels)
    inputs = {"image": first} | ({"last_image": last} if task == "flf2v" else {})
    calls, expected = run_stock(stock_pipeline(tiny(kind), kind), ours.noise, **inputs)
    assert_close(ours.conditions["frames"], calls[0]["hidden_states"][:, 16:])
    if (embedded := calls[0]["encoder_hidden_states_image"]) is not None:
        assert_close(ours.conditions["images"][0], embedded)
    assert ("images" in ours.conditions) == (kind != "i2v-a14b")
    assert_close(ours.video(), expected)


def test_two_experts_each_with_its_own_guidance(tiny, tmp_path):
    ours = Ours(tiny("t2v-a14b"), "t2v", write_dataset(tmp_path, [{"video": VIDEO}]))
    stock = stock_pipeline(tiny("t2v-a14b"), "t2v-a14b")
    _, expected = run_stock(stock, ours.noise, guidance_scale_2=2.0)
    assert_close(ours.video(transformer_2=2.0), expected)
    assert (ours.video() - expected).abs().max() > 1e-3


def test_a_clean_first_frame_with_a_timestep_for_each_token(tiny, tmp_path):
    ours = Ours(tiny("ti2v"), "i2v", write_dataset(tmp_path, [{"video": VIDEO}]))
    noise = torch.cat([torch.randn_like(ours.noise[:, :, :1]), ours.noise], dim=2)
    stock = stock_pipeline(tiny("ti2v"), "ti2v")
    calls, expected = run_stock(stock, noise, image=images(ours.clip.pixels)[0])
    assert_close(ours.conditions["prefix"], calls[0]["hidden_states"][:, :, :1])
    assert_close(ours.video(), expected)


def test_a_pair_is_computed_as_a_clean_first_frame_and_one_noisy_one(tiny, tmp_path):
    """No stock pipeline does pairs, but TI2V's lays its tokens out in the same way."""
    row = {"image": VIDEO[0], "source_image": VIDEO[1]}
    ours = Ours(tiny("ti2v"), "pairs", write_dataset(tmp_path, [row]))
    _, expected = run_stock(
        stock_pipeline(tiny("ti2v"), "ti2v"), ours.noise.repeat(1, 1, 2, 1, 1), num_frames=5,
        image=Image.fromarray(VIDEO[1]), guidance_scale=1.0, output_type="latent",
    )  # fmt: skip
    assert_close(torch.cat([ours.conditions["prefix"], ours.latents()["video"]], dim=2), expected)


@pytest.mark.parametrize("given", ["control mask reference", "control", "reference", "mask"])
def test_control_masks_and_references(tiny, tmp_path, given):
    references = (picture(20, 16, 64), picture(21, 32, 32))  # neither fills the frame
    extras = {"control_video": VIDEO[::-1], "mask": MASK, "reference_image": references}
    row = {column: v for column, v in extras.items() if column.split("_")[0] in given}
    ours = Ours(tiny("vace"), "vace", write_dataset(tmp_path, [{"video": VIDEO} | row]))
    inputs, read = {}, ours.clip.extras
    if "control" in given:
        inputs["video"] = images(read["control.0"])
    if "mask" in given:
        hidden = read["mask.0"].float().mean(dim=-1, keepdim=True) > 127.5
        inputs["mask"] = images(hidden.expand(-1, -1, -1, 3).to(torch.uint8) * 255)
        if "control" not in given:  # as tensors, since no byte is exactly grey
            videos = (ours.clip.pixels / 255).where(~hidden, 0.5), hidden.expand(-1, -1, -1, 3)
            inputs["video"], inputs["mask"] = (v.float().permute(0, 3, 1, 2)[None] for v in videos)
    if "reference" in given:
        inputs["reference_images"] = images(references)
    calls, expected = run_stock(stock_pipeline(tiny("vace"), "vace"), ours.noise, **inputs)
    assert_close(ours.conditions["control"], calls[0]["control_hidden_states"])
    assert_close(ours.video(), expected)
