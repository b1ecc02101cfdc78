"""`videodit quantize` on two gloo ranks."""

import json
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

from tests.support.runs import listing
from videodit.cli.main import main

pytestmark = [pytest.mark.ci, pytest.mark.usefixtures("no_dinov2")]
SETTINGS = ["data.frames=5", "data.height=64", "data.width=64", "validation.steps=2"]
SETTINGS += ["validation.guidance=4", "validation.negative_prompt=blurred", "--accelerator=cpu"]
SETTINGS += ["precision.compute_dtype=fp32", "--effort=quick", "--samples=3"]


def test_a_signalled_job_goes_on_to_the_file_and_the_scores_of_one_process(tiny_wan, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    command, ended = ["quantize", str(tiny_wan), "two", *SETTINGS, "--seeds=1"], threading.Event()

    def signal_while_rank_zero_works_alone():
        while not ended.is_set():
            if any(Path(".two.quantizing").glob("*/transformer/block-*")):
                os.kill(os.getpid(), signal.SIGUSR1)
                return
            time.sleep(0.01)

    threading.Thread(target=signal_while_rank_zero_works_alone, daemon=True).start()
    try:
        with pytest.raises(SystemExit) as stop:
            main([*command, "--devices=2"])
    finally:
        ended.set()
    assert stop.value.code == 138 and listing(".") == [".two.quantizing"]
    assert main([*command, "--devices=2"]) == 0
    assert main(["quantize", str(tiny_wan), "one", *SETTINGS, "--seeds=1"]) == 0

    names = ("one", "two")
    files = [Path(name, "transformer/model.safetensors").read_bytes() for name in names]
    assert files[0] == files[1]
    one, two = (json.loads(Path(f"{name}-report/report.json").read_text()) for name in names)
    assert one["arms"] == ["dense", "ptq", "calibrated", "calibrated_unpaired", "fp8"]
    assert [one[key]["paired"] for key in one["arms"]] == [False, False, True, False, False]
    for key in one["arms"]:
        assert one[key]["by_sample"]["psnr"] == two[key]["by_sample"]["psnr"]


def test_an_error_of_rank_zero_ends_the_rank_that_waits(tiny_wan, capsys):
    tiny = ["data.frames=1", "data.height=16", "data.width=16", "--seeds=0", "--devices=2"]
    assert main(["quantize", str(tiny_wan), "out", *SETTINGS, *tiny]) == 2
    assert "too few to calibrate" in capsys.readouterr().err
