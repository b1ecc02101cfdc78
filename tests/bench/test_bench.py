"""The benchmarks' logic at small sizes. No test here looks at how long anything takes."""

import json
from pathlib import Path

import pytest

from videodit.bench import block, data, step
from videodit.bench.timing import summarise
from videodit.cli.main import main
from videodit.core.shapes import ClipShape


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(block, "WAN_1_3B", block.BlockSize("small", 2, 32, 128, 16, layers=2))
    monkeypatch.setattr(step, "FULL_SIZE", ("data.frames=5", "data.height=32", "data.width=32"))
    monkeypatch.setattr("videodit.execution.compilation.BACKEND", "aot_eager")


def bench(*suites):
    assert main(["bench", "--only", *suites, "--tokens=32", "--rounds=2", "--json=out.json"]) == 0
    return json.loads(Path("out.json").read_text())


def test_a_ratio_is_of_the_medians_and_its_spread_is_over_the_rounds():
    found = summarise({"first": [1, 2, 4, 8, 9], "second": [2, 8, 6, 8, 27]})["second"]
    assert found == {"seconds": 8, "ratio": 2, "low": 1.5, "high": 3}


@pytest.mark.ci
def test_each_precision_and_torchao_race_dense(capsys):
    (result,) = bench("qat")
    assert {"dense", *block.ARMS, "torchao's quantizer, compiled"} < set(result["steps"])
    assert result["steps"]["dense"]["ratio"] == 1
    assert all(0 < each["low"] <= each["high"] for each in result["steps"].values())
    assert [each["met"] for each in result["targets"]] == [
        each["value"] <= limit
        for each, limit in zip(result["targets"], [1.1, 1.05, 1], strict=True)
    ]
    assert "over dense" in capsys.readouterr().out


@pytest.mark.ci
def test_whole_steps_race_a_bare_loop_and_each_arm_runs_its_own_precision(monkeypatch):
    switched, stop = [], step.Turns._stop

    def noting(self, module, name):
        switched.append((name, module.step > module.dense_steps))
        stop(self, module, name)

    monkeypatch.setattr(step, "peak_tflops", lambda name: 1.0)
    nano, one_block = bench("step")
    monkeypatch.setattr(step.Turns, "_stop", noting)
    (model,) = bench("model")
    assert list(nano["steps"]) == list(one_block["steps"]) == ["a bare loop", "dense"]
    assert [each for each in switched if each[0] != "a bare loop"] == [
        ("dense", False),
        ("nvfp4_qat", True),
    ] * 4
    dense = model["steps"]["dense"]
    linears, attention = 2 * ((6 * 8 + 1024) * 64**2 + 16 * 64 * 128), 4 * 8 * 520 * 64
    assert dense["mfu"] == pytest.approx(3 * 2 * (linears + attention) / dense["seconds"] / 1e12)


def test_the_quantizer_races_a_copy():
    (result,) = bench("quantizer")
    assert result["targets"][0]["value"] == result["steps"]["quantizer"]["ratio"] > 0


def test_bench_gives_fp4_attentions_time_and_memory_beside_sdpas(capsys):
    options = ["--tokens", "64", "--rounds", "1", "--compute-dtype", "fp32", "--json", "out.json"]
    assert main(["bench", "--only", "attention", "--accelerator", "cpu", *options]) == 0
    steps = json.loads(Path("out.json").read_text())[0]["steps"]
    gradients = 3 * 2 * 64 * 32 * 4
    assert gradients < steps["SDPA"]["bytes"] < steps["FP4 Q, K, P and V"]["bytes"]
    assert "over SDPA" in capsys.readouterr().out


def test_bench_measures_the_data_path(monkeypatch, capsys):
    sizes = data.DataSizes(ClipShape(5, 32, 32, 16), ClipShape(9, 48, 64, 25), 4, 20, 30)
    monkeypatch.setattr(data, "REAL_SIZES", sizes)
    assert main(["bench", "--only", "data", "--rounds", "1", "--json", "out.json"]) == 0
    (result,) = json.loads(Path("out.json").read_text())
    assert list(result["encoded"]) == ["bare webdataset", "videodit"]
    assert list(result["decoding"]) == ["a plain PyAV loop", "videodit"]
    assert min(*result["scaling"].values(), *result["planning"].values()) > 0
    assert "30 shards" in capsys.readouterr().out
