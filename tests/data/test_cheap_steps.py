"""Larger batches of small samples, 16-bit latents, kept encodings, and when blocks compile."""

import tarfile
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

import videodit
from tests.support.layouts import assert_same_training, layouts
from tests.support.runs import SHORT, SMALL, series, train
from tests.support.videos import write_clips
from videodit.cli.main import main
from videodit.data.open import open_sources
from videodit.models.wan import encoders
from videodit.runs.settings import with_data


@pytest.fixture
def mixed():
    """Two clips of 768 tokens, and eight stills of 256."""
    clips = write_clips(write_clips(Path("clips"), 2, frames=9), 8, "still", frames=1)
    size = ["data.frames=9", "data.height=256", "data.width=256", "data.buckets.frames=[1]"]
    return [*SMALL, *size, f"data.train={clips}", "data.batch_tokens=512", "log.sample_keys=true"]


def test_stills_take_a_larger_batch_and_an_epoch_still_has_each_sample_once(mixed):
    base = [each for each in mixed if "max_steps" not in each]
    train("run", "trainer.epochs=1", base=base)
    steps = list(series("run", "data/keys").values())
    assert sorted(map(len, steps)) == [1, 1, 2, 2, 2, 2]
    assert all(("still" in names[0]) == (len(names) == 2) for names in steps)
    assert set(Counter(name for names in steps for name in names).values()) == {1}


@pytest.mark.parametrize("layout", layouts(ci="ddp"))
def test_ranks_share_the_larger_batches(mixed, layout):
    base = [*mixed, "data.global_batch_size=2", "precision.compute_dtype=fp32", "optim.eps=1e-4"]
    train("one", base=base)
    train("run", *layout, base=base)
    assert_same_training("run", "one", 1e-4)


@pytest.mark.parametrize(
    ("flags", "dtype"), [([], torch.bfloat16), (["--dtype=fp32"], torch.float32)]
)
def test_a_pretrained_models_latents_are_stored_in_its_compute_dtype(tiny_wan, flags, dtype):
    settings = [*SHORT, f"model.pretrained={tiny_wan}", "precision.compute_dtype=bf16"]
    assert main(["encode", *settings, f"data.train={write_clips(Path('clips'), 1)}", *flags]) == 0
    with tarfile.open(next(Path("encoded").glob("*.tar"))) as tar:
        (member,) = (name for name in tar.getnames() if "latents" in name)
        assert load(tar.extractfile(member).read())["video"].dtype == dtype


def test_a_later_launch_encodes_only_what_has_changed(tiny_wan, monkeypatch, tmp_path):
    monkeypatch.setenv("VIDEODIT_CACHE", str(tmp_path / "cache"))
    calls = Counter()
    for kind in (encoders.WanVAE, encoders.WanTextEncoder):

        def counted(self, x, encode=kind.encode):
            calls[type(self).__name__] += 1
            return encode(self, x)

        monkeypatch.setattr(kind, "encode", counted)
    clips = write_clips(Path("clips"), 2)
    base = [*SHORT, f"model.pretrained={tiny_wan}", f"data.train={clips}", "trainer.max_steps=2"]
    train("first", base=base)
    assert calls == {"WanVAE": 2, "WanTextEncoder": 2}
    calls.clear()
    train("second", base=base)
    assert not calls and series("second") == series("first")

    other = write_clips(Path("other"), 1, "other") / "other0.mp4"
    other.replace(clips / "clip0.mp4")
    (clips / "clip1.txt").write_text("another caption")
    train("third", base=base)
    assert calls == {"WanVAE": 1, "WanTextEncoder": 1}

    monkeypatch.setenv("VIDEODIT_CACHE_GB", "1e-9")
    train("fourth", base=base)
    assert calls == {"WanVAE": 3, "WanTextEncoder": 3}


@pytest.mark.parametrize(
    ("settings", "compiles"),
    [
        ([], True),
        (["trainer.max_steps=150"], False),
        (["trainer.compile=false"], False),
        (["trainer.accelerator=cpu"], False),
        (["adapter=lora", "trainer.offload_weights=blocks"], False),
        (["trainer.activation_checkpointing=custom", "trainer.keep_activations=[ffn]"], False),
        (["model.sparsity=0.5"], False),
        (["model.sparsity=0.5", "model.sparsity_ramp=0"], True),
        (["model.pretrained=null"], False),
    ],
)
def test_a_long_run_of_a_pretrained_model_compiles_on_a_gpu(
    tiny_wan, monkeypatch, settings, compiles
):
    monkeypatch.setattr("videodit.runs.settings.can_compile_for_gpu", lambda: True)
    data = ["data=synthetic", "data.frames=5", "data.height=32", "data.width=32"]
    config = videodit.compose([*data, f"model.pretrained={tiny_wan}", *settings])
    decided = with_data(config, open_sources(config.data_settings, "train"))
    assert decided.block_wrapper.compile is compiles
