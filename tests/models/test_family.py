"""What a family gets from its base classes."""

from typing import ClassVar

import torch

from videodit.extend import Geometry, LatentFormat, PipelineFamily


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
