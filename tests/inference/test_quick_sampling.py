"""What makes sampling and previews cheaper: compiling, 16 bits, resuming, and fewer previews."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping

import videodit
from tests.support.runs import callback, contents, listing, series, train
from tests.support.tiers import tiers
from videodit.cli.main import main
from videodit.core.device import Compute
from videodit.models import attention
from videodit.models.blocks import wrap
from videodit.models.encoders import Encoders


def test_a_batch_of_prompts_goes_on_where_it_stopped(run, capsys):
    Path("prompts.txt").write_text("a fox\na crow\na hare\n")
    command = ["sample", str(run()), "--prompts=prompts.txt", "--out=videos"]
    assert main(command) == 0
    whole, (first, second, _) = contents("videos"), sorted(Path("videos").iterdir())
    second.unlink()
    written, _ = first.stat().st_mtime_ns, capsys.readouterr()
    assert main(command) == 0
    assert capsys.readouterr().out.count("Wrote") == 1
    assert contents("videos") == whole and first.stat().st_mtime_ns == written
    assert main([*command, "--seed=5"]) == 2  # these are not that command's videos
    assert main([*command, "--force"]) == 0
    assert capsys.readouterr().out.count("Wrote") == 3


@pytest.mark.parametrize("precision", tiers(ci=["", "precision=bf16"], long=["precision=fp8"]))
def test_compiled_blocks_sample_the_same_under_guidance(run, precision, monkeypatch):
    graphs = []
    monkeypatch.setattr(wrap, "BACKEND", lambda graph, _: graphs.append(graph) or graph)
    torch.compiler.reset()
    settings = [*precision.split(), "precision.compute_dtype=fp32"]
    eager = videodit.load(run(), settings).sample("a fox").pixels
    assert not graphs
    fast = videodit.load(run(), [*settings, "trainer.compile=true"]).sample("a fox").pixels
    assert 0 < len(graphs) <= 2
    assert (fast.float() - eager).abs().mean() < 1


def test_sampling_takes_the_attention_kernel_that_it_is_given(run, monkeypatch, capsys):
    seen, attend = set(), attention.attend

    def watched(*arguments):
        seen.add(torch.backends.cuda.flash_sdp_enabled())
        return attend(*arguments)

    monkeypatch.setattr(attention, "attend", watched)
    command = ["sample", str(run()), "--prompt=a fox", "--out=a.mp4", "--force"]
    assert main([*command, "--attention=math"]) == 0
    assert seen == {False}
    assert main([*command, "--attention=flash3"]) == 2
    assert "cannot run here" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("gain", "frames", "is_exact", "wanted"),
    [
        (0.1, 16, False, "bf16"),
        (30, 16, False, "fp32"),
        (0.1, 16, True, "fp32"),
        (0.1, 4, False, "fp32"),
    ],
    ids=["harmless", "harmful", "asked for", "too small to try"],
)
def test_a_video_is_decoded_in_bf16_only_if_that_is_as_good(gain, frames, is_exact, wanted):
    family = videodit.compose(["model.variant=t2v-1.3b"]).model
    encoders = Encoders(family, Compute(torch.device("cpu"), torch.bfloat16))
    weight, latents = gain * torch.randn(16, 16), torch.randn(1, 3, frames, 16, 16)
    vars(encoders)["codec"] = SimpleNamespace(decode=lambda x, tiled=False: x @ weight)
    found = encoders.decode(latents, False, is_exact)
    assert found.dtype == torch.float32
    assert found.equal(latents @ weight) == (wanted == "fp32")


def test_a_pretrained_models_previews_take_a_tenth_of_the_work_by_default():
    config = videodit.compose(["experiment=lora_wan_14b"])
    assert config.preview_steps(3) == [1000, 2000]  # 600 passes, beside 6,000 of training
    assert config.preview_steps(100) == [2000]
    for own in (["experiment=lora_wan_14b", "validation.every=500"], ["trainer.max_steps=2000"]):
        config = videodit.compose(own)
        assert config.preview_steps(100) == [*range(0, 2000, config.validation.every), 2000]


def test_validations_without_a_preview_measure_the_loss():
    own = ["validation.every=2", "validation.preview_share=0.2", "validation.timesteps=[500]"]
    train("run", *own, "validation.clips=1")  # 4.5 passes pay for two previews of two steps
    assert list(series("run", "val/loss")) == [0, 2, 4, 6]
    assert list(series("run", "val/ms_ssim")) == [4, 6]
    assert {name.partition("/")[0] for name in listing("run/videos")} == {
        "step-000004",
        "step-000006",
    }
    stopping = callback(EarlyStopping, monitor="val/ms_ssim", mode="max", patience=9)
    train("watched", *own, stopping)
    assert list(series("watched", "val/ms_ssim")) == [0, 2, 4, 6]
