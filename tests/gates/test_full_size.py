"""Wan 1.3B and its VAE at full size, with random weights, from a LoRA to a sample."""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from transformers import UMT5Config, UMT5EncoderModel

from tests.support.pipelines import save_tiny_wan
from tests.support.runs import series
from tests.support.videos import write_clips
from videodit.models.wan.released import release_of

pytestmark = pytest.mark.long


def command(*words):
    """Run it, and return the most memory that it held which the system could not have dropped."""
    process, peak = psutil.Popen([sys.executable, "-m", "videodit", *words]), 0
    while process.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)  # without the pages of mapped files
        time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, words)
    return peak


def save_full_size(folder):
    """Its text encoder has the real width, and one layer."""
    save_tiny_wan(folder)
    for part in ("transformer", "vae", "text_encoder"):
        for file in (folder / part).iterdir():
            file.unlink()
    release = release_of("Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
    transformer = WanTransformer3DModel.from_config(release.transformer)
    assert transformer.num_parameters() == 1_418_996_800
    transformer.save_pretrained(folder / "transformer", max_shard_size="5GB")
    AutoencoderKLWan().save_pretrained(folder / "vae")
    text = UMT5Config(vocab_size=128, d_model=4096, d_ff=10240, num_heads=64, num_layers=1)
    UMT5EncoderModel(text).to(torch.bfloat16).save_pretrained(folder / "text_encoder")


def test_a_lora_its_export_and_a_sample_stay_within_the_plan():
    save_full_size(Path("wan"))
    settings = [
        "model.pretrained=wan", "adapter=lora", f"data.train={write_clips(Path('clips'), 2)}",
        "data.frames=5", "data.height=128", "data.width=128", "trainer.max_steps=2", "log.every=1",
        "trainer.accelerator=cpu", "trainer.activation_checkpointing=full", "validation.every=2",
        "validation.steps=2", "validation.loss_clips=0", "run.dir=run",
    ]  # fmt: skip
    command("plan", *settings, "--json=plan.json")
    planned = json.loads(Path("plan.json").read_text())["node_bytes"]
    peaks = {
        "train": command("train", *settings),
        "lora": command("export", "run", "adapter", "--format=lora"),
        "nvfp4": command(
            "export", "run", "packed", "--format=nvfp4", "--nearest", "--calibration-passes=1"
        ),
        "sample": command("sample", "packed", "--prompt=a cat", "--out=cat.mp4"),
    }
    print({name: f"{size / 2**30:.1f} GiB" for name, size in (peaks | {"plan": planned}).items()})
    assert list(series("run")) == [1, 2] and Path("cat.mp4").stat().st_size
    assert max(peaks.values()) <= planned < 2 * peaks["train"]
