"""What a family gets from its base classes."""

import shutil
from typing import ClassVar

import torch
from diffusers import AutoencoderKLWan

import videodit
from videodit.extend import BasePipeline, Geometry, LatentFormat, PipelineFamily, SavedPart


class Least(PipelineFamily):
    """As the first release had one written: `_pipeline` returns None for `nano`."""

    nano_revision: ClassVar[str] = "formulas-1"
    build = initial_weights = blocks = velocity = lambda self: None
    load_codec = load_text_encoder = lambda self: None

    def geometry(self):
        return Geometry("Least", LatentFormat(4, 4, 8, 16, 64), 4, 8)

    def _pipeline(self):
        return None

    def _encoders(self):
        return {"codec": ["vae"], "text": ["t5", "clip"]}


def test_a_family_with_no_pipeline_needs_no_files_and_has_its_nano_revision():
    family = Least(family="least", variant="nano", pretrained=None)
    family.check_files(experts=["transformer"], encoders=["codec", "text"])
    assert family.encoder_ids() == {"codec": "formulas-1", "text": "formulas-1"}
    assert sum(family.encoder_bytes(torch.bfloat16).values()) == 0


def test_the_default_banner_says_where_the_weights_come_from():
    nano = Least(family="least", variant="nano", pretrained=None)
    real = Least(family="least", variant="7b", pretrained="someone/least-7b")
    assert nano.describe() == ["Least nano, from scratch"]
    assert real.describe() == ["Least 7b, fine-tuning someone/least-7b"]


def test_a_family_reads_its_configs_once_and_a_changed_copy_reads_its_own(tiny, tmp_path):
    shutil.copytree(tiny("t2v"), tmp_path / "wan")
    settings = [f"model.pretrained={tmp_path / 'wan'}"]
    family, fresh = (videodit.compose(settings).model for _ in range(2))
    geometry = family.geometry()
    shutil.rmtree(tmp_path / "wan/transformer")
    assert family.geometry() == geometry and family.inputs().frames is None
    assert family == fresh and family.model_dump().keys() == fresh.model_dump().keys()
    assert family.model_copy(update={"pretrained": str(tiny("i2v"))}).inputs().frames == "channels"


def test_a_pipeline_in_diffusers_layout_needs_only_to_find_its_parts(tiny_wan):
    class Folders(BasePipeline):
        def part(self, name):
            return SavedPart(self._repository, name)

    pipeline = Folders(str(tiny_wan), None, {})
    vae = AutoencoderKLWan.from_pretrained(tiny_wan / "vae")
    assert pipeline.parameters("vae") == vae.num_parameters()
    assert pipeline.digest(["text_encoder"]) and pipeline.digest(["image_encoder"]) is None
