"""`videodit plan --quantize`."""

import json
from pathlib import Path

import pytest

from tests.support.runs import SMALL
from videodit.cli.main import main

GIB = 2**30


def planned(*arguments):
    assert main(["plan", *arguments, "--json=plan.json"]) == 0
    return json.loads(Path("plan.json").read_text())


@pytest.mark.ci
def test_more_blocks_take_more_of_the_host_and_hardly_more_of_the_device():
    few, many = (
        planned(*SMALL, "model.ffn_dim=4096", f"model.layers={n}", "--quantize=quick")["phases"]
        for n in (2, 8)
    )
    block = 4 * 2 * 32 * 4096
    for phase in ("sampling", "folding", "rounding", "tuning"):
        assert many[phase]["device"] - few[phase]["device"] < block
        assert many[phase]["host"] > few[phase]["host"]


@pytest.mark.long
def test_a_14b_model_is_quantized_on_a_card_of_24_gb():
    size = ["data.height=480", "data.width=832"]
    found = planned("model.variant=t2v-14b", *size, "--quantize=thorough", "--gpu-memory=24")
    assert found["fits"] and found["gpu_bytes"] < 22 * GIB
