"""What is fetched from the Hub, which here is a folder."""

import shutil
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
import pytest
import torch

import videodit
from tests.support.ltx2 import save_split_files, stock_ltx2
from tests.support.runs import SHORT, listing, train
from tests.support.videos import write_clips
from videodit.cli.main import main
from videodit.models import repository


@pytest.fixture
def hub(monkeypatch):
    """The repositories are `hub/OWNER/NAME`, and what has been downloaded is in `cache`."""

    def snapshot_download(name, revision, allow_patterns, local_files_only=False):
        served, cached = Path("hub", name), Path("cache", name).absolute()
        for file in () if local_files_only else served.rglob("*.*"):
            if file.is_file() and fnmatch(str(inside := file.relative_to(served)), *allow_patterns):
                (cached / inside).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, cached / inside)
        return cached.resolve(strict=True)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    repository._download.cache_clear()
    yield Path("hub")
    repository._download.cache_clear()


def downloaded():
    return {file.parent.name for file in Path("cache").rglob("*.safetensors")}


def test_training_on_encoded_data_downloads_no_text_encoder(hub, tiny_wan):
    shutil.copytree(tiny_wan, hub / "owner/wan")
    settings = [*SHORT, "model.pretrained=owner/wan", "trainer.max_steps=1"]
    clips = f"data.train={write_clips(Path('clips'), 2)}"
    assert main(["encode", *settings, clips, "--out=encoded"]) == 0
    shutil.rmtree("cache")
    repository._download.cache_clear()

    train("quiet", "data.train=encoded", base=settings)
    assert downloaded() == {"transformer"} and "text_encoder" not in listing("quiet/export")
    train("validating", "data.train=encoded", "validation.every=1", base=settings)
    assert downloaded() == {"transformer", "vae"}


def test_a_file_in_a_subfolder_opens(hub, tiny_wan):
    path = "owner/files/split_files/diffusion_models/wan.safetensors"
    assert main(["export", str(tiny_wan), str(hub / path), "--format=comfyui"]) == 0
    own, swapped = (
        videodit.compose([f"model.pretrained={tiny_wan}", *more]).model
        for more in ([], [f"model.transformer={path}"])
    )
    weights = (
        {name: tensor.bfloat16() for name, tensor in family.initial_weights("transformer", 0)}
        for family in (swapped, own)
    )  # as the export stores them
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.ci
def test_25s_parts_are_fetched_one_by_one(hub, tiny_ltx2):
    save_split_files(hub / "Lightricks/LTX-2.5", stock_ltx2(tiny_ltx2("2.5")))
    settings = ["model=ltx2", "model.variant=2.5", "model.pretrained=Lightricks/LTX-2.5"]
    assert videodit.compose(settings).model.geometry().latents.text_width == 4096
    assert not downloaded()
    family = videodit.compose([*settings, "model.revision=main"]).model
    assert downloaded() == {"diffusion_models"} and not family.is_downloaded("text")
    assert all(family.encoder_ids().values())
    assert downloaded() == {"diffusion_models", "text_encoders", "vae"}


def test_an_export_on_the_hub_still_knows_which_lora_it_holds(hub, tiny_wan):
    train("run", f"model.pretrained={tiny_wan}", "adapter=lora", "trainer.max_steps=1", base=SHORT)
    shutil.copytree("run/export", hub / "owner/tuned")
    with pytest.raises(videodit.UserError, match="twice"):
        videodit.load("owner/tuned", lora="run")
