import json
import shutil
from unittest import mock

import huggingface_hub
import pytest
import torch
from diffusers import WanPipeline
from safetensors.torch import load_file, save_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import videodit
from tests.support.fp4 import relative_error
from tests.support.models import FP32, denoiser, first_clips
from tests.support.pipelines import edit_json
from tests.support.runs import SMALL, train
from videodit import UserError
from videodit.models.encoders import Encoders
from videodit.models.parts import Part
from videodit.quant.nvfp4_qat import NVFP4Gemm
from videodit.sampling import Guidance, sample, sigma_schedule

CAPTION = "A  cafÃ© &amp; a\nbike"


@pytest.fixture(scope="module")
def stock(tiny_wan):
    pipeline = WanPipeline.from_pretrained(tiny_wan)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@pytest.fixture(scope="module")
def encoders(tiny_wan):
    return Encoders(videodit.compose([f"model.pretrained={tiny_wan}"]).model, FP32)


@torch.no_grad()
def test_against_the_pipelines_text_embeddings(stock, encoders):
    expected, _ = stock.encode_prompt(CAPTION, None, False, max_sequence_length=512)
    assert torch.equal(encoders.text.encode(CAPTION)["text"], expected)


def test_against_the_pipelines_latents(stock, encoders):
    video = torch.rand(1, 3, 5, 32, 48) * 2 - 1
    mean, std = (
        torch.tensor(stock.vae.config[key]).view(1, 16, 1, 1, 1)
        for key in ("latents_mean", "latents_std")
    )
    expected = (stock.vae.encode(video).latent_dist.mode() - mean) / std
    torch.testing.assert_close(encoders.codec.encode(video), expected)


def test_against_the_pipelines_velocity(tiny_wan, stock):
    latents, text = torch.randn(2, 16, 2, 4, 6), torch.randn(2, 512, 32)
    expected = stock.transformer(latents, torch.tensor([999.0, 625.87]), text).sample
    ours = denoiser(f"model.pretrained={tiny_wan}")
    found = ours("transformer", {"video": latents}, torch.tensor([0.999, 0.62587]), {"text": text})
    assert relative_error(found["video"], expected) < 1e-5


def test_against_the_pipelines_guided_video(tiny_wan, stock, encoders):
    noise, set_timesteps = torch.randn(1, 16, 2, 4, 6), stock.scheduler.set_timesteps

    def evenly_spaced(steps, device):
        set_timesteps(sigmas=[1.0, 0.75, 0.5, 0.25])

    with mock.patch.object(stock.scheduler, "set_timesteps", evenly_spaced):
        expected = stock(
            CAPTION, "blur", height=32, width=48, num_frames=5, guidance_scale=4.0, latents=noise,
            output_type="pt",
        ).frames  # fmt: skip
    latents = sample(
        denoiser(f"model.pretrained={tiny_wan}"),
        {"video": noise},
        encoders.text.encode(CAPTION),
        sigma_schedule(4, shift=3.0),
        Guidance(4.0, encoders.text.encode("blur")),
    )
    found = encoders.codec.decode(latents["video"]).transpose(1, 2) / 2 + 0.5
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_each_block_quantizes_seven_inputs_for_its_ten_linears():
    ours = denoiser(*SMALL, "precision=nvfp4_qat")
    channels = ours.transformer.config.in_channels
    latents, text = {"video": torch.randn(1, channels, 2, 4, 4)}, {"text": torch.randn(1, 16, 64)}
    with mock.patch.object(
        NVFP4Gemm, "quantize_input", autospec=True, side_effect=NVFP4Gemm.quantize_input
    ) as quantize:
        ours("transformer", latents, torch.ones(1), text)
    assert quantize.call_count == 2 * 7


@pytest.mark.parametrize("task", ["t2v", "flf2v", "vace"])
def test_against_torchs_flop_counter(task):
    settings = [*SMALL, f"task={task}"]
    ours, config, ((_, clip),) = (
        denoiser(*settings),
        videodit.compose(settings),
        first_clips(1, *settings),
    )
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        ours("transformer", clip.latents, torch.ones(1), clip.conditions)
    counts = counter.get_flop_counts()
    blocks = [name for name in counts if name.rpartition(".")[0].endswith("blocks")]
    assert config.model.forward_flops(config.data.shape) == sum(
        sum(counts[name].values()) for name in blocks
    )


def test_a_hub_id_is_read_from_the_hubs_cache(tiny_wan, stock, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--tests--tiny-wan"
    shutil.copytree(tiny_wan, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    ours = denoiser("model.pretrained=tests/tiny-wan")
    torch.testing.assert_close(ours.transformer.state_dict(), stock.transformer.state_dict())
    assert ours.family.load_text_encoder(FP32).encode("a")["text"].shape == (1, 512, 32)
    with pytest.raises(UserError, match="the Hub did not serve it"):
        videodit.compose(["model.pretrained=tests/no-such-model"])


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("transformer/config.json", {"in_channels": 36}, "was not built for task=t2v"),
        ("transformer/config.json", {"_class_name": "FluxTransformer2DModel"}, "holds a Flux"),
        ("transformer/config.json", {"rope_max_seq_len": 32}, "data.width=832 is beyond"),
        ("model_index.json", {"boundary_ratio": 0.875}, "has no transformer_2/config.json"),
        ("model_index.json", None, "has no model_index.json"),
        ("text_encoder/model.safetensors", None, "lacks text_encoder/model.safetensors"),
        ("tokenizer/tokenizer.json", None, "has no tokenizer"),
    ],
)
def test_an_unfit_pipeline_is_refused_before_weights_load(
    tiny_wan, tmp_path, monkeypatch, file, changes, message
):
    folder = shutil.copytree(tiny_wan, tmp_path / "wan")
    edit_json(folder / file, **changes) if changes else (folder / file).unlink()
    monkeypatch.setattr(Part, "weights", None)
    with pytest.raises(UserError, match=message):
        train("run", f"model.pretrained={folder}", base=["data.frames=1", "data.demo_clips=1"])


def test_a_missing_tensor_is_never_left_uninitialised(tiny_wan, tmp_path):
    folder = shutil.copytree(tiny_wan, tmp_path / "wan") / "transformer"
    index = json.loads((folder / "diffusion_pytorch_model.safetensors.index.json").read_text())
    shard = folder / index["weight_map"]["proj_out.bias"]
    save_file({k: v.clone() for k, v in load_file(shard).items() if k != "proj_out.bias"}, shard)
    with pytest.raises(UserError, match=r"such as proj_out\.bias"):
        denoiser(f"model.pretrained={folder.parent}")
