"""The benchmarks' logic at small sizes. No test here looks at how long anything takes."""

import json
from itertools import chain, repeat
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.support.runs import ROOT, train
from videodit.bench import block, data, sparse, step, suites, timing
from videodit.bench.timing import summarise
from videodit.cli.main import main
from videodit.core.device import Compute
from videodit.core.shapes import ClipShape


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(block, "WAN_1_3B", block.BlockSize("small", 2, 32, 128, 16, layers=2))
    monkeypatch.setattr(step, "FULL_SIZE", ("data.frames=5", "data.height=32", "data.width=32"))
    monkeypatch.setattr("videodit.models.blocks.wrap.BACKEND", "aot_eager")


def bench(*names):
    assert main(["bench", "--only", *names, "--tokens=32", "--rounds=2", "--json=out.json"]) == 0
    return json.loads(Path("out.json").read_text())


def test_a_ratio_is_of_the_medians_and_its_spread_is_over_the_rounds():
    found = summarise({"first": [1, 2, 4, 8, 9], "second": [2, 8, 6, 8, 27]})["second"]
    assert found == {"seconds": 8, "ratio": 2, "low": 1.5, "high": 3}


def test_a_race_reports_the_time_of_one_call_without_the_warm_up(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    def taking(seconds):
        durations = chain([60], repeat(seconds))  # the first call compiles
        return lambda: now.append(now.pop() + next(durations))

    cpu = Compute.resolve("cpu", "fp32")
    found = timing.race({"quick": taking(1 / 64), "slow": taking(1 / 4)}, cpu, rounds=3)
    assert found["quick"]["seconds"] == 1 / 64
    assert found["slow"] == {"seconds": 1 / 4, "ratio": 16, "low": 16, "high": 16}


@pytest.mark.parametrize(("cost", "verdict"), [(1.04, "met"), (1.08, "MISSED")])
def test_qat_may_cost_5_percent(monkeypatch, capsys, cost, verdict):
    seconds = {"dense": [1.0], "nvfp4_qat": [cost], "slow rival": [3.0], "fast rival": [0.9]}
    rivals = dict.fromkeys(["slow rival", "fast rival"])
    monkeypatch.setattr(block, "installed_rivals", lambda compute: rivals)
    steps = {name: own | {"bytes": 2**20} for name, own in summarise(seconds).items()}
    monkeypatch.setattr(block, "race", lambda *_, **__: steps)
    assert main(["bench", "--only", "nvfp4", "--accelerator=cpu"]) == 0
    out = capsys.readouterr().out
    assert f"{verdict}: QAT over dense is {cost}" in out
    assert "met: QAT's peak memory over dense is 1.000" in out
    assert f"MISSED: QAT over the fastest rival is {cost / 0.9:.3f}" in out


@pytest.mark.ci
def test_every_shipped_quantized_precision_and_torchao_race_dense():
    (result,) = bench("qat")
    shipped = {file.stem for file in (ROOT / "configs/hydra/precision").glob("*.yaml")}
    shipped.remove("int8")  # which is int8_qat from the first step
    expected = shipped - {"bf16", "fp32"} | {"dense", "torchao's quantizer, compiled"}
    assert expected <= set(result["steps"])


@pytest.mark.ci
def test_whole_steps_race_a_bare_loop_and_each_precision_takes_its_turn(monkeypatch):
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


@pytest.mark.ci
def test_packed_blocks_race_a_dense_one_and_torchaos_and_a_lora_races_on_both_bases():
    own, nano, lora = bench("forward", "lora")
    assert list(own["steps"]) == ["dense", "int8", "packed nvfp4", "torchao's int8"]
    assert [target["at_most"] for target in nano["targets"]] == [1.3]
    assert list(lora["steps"]) == ["on dense", "on int8"]
    assert 0.5 < lora["targets"][1]["value"] < 0.55


def test_a_paired_step_is_timed_in_each_format_beside_two_passes(monkeypatch):
    monkeypatch.setattr(timing, "_LEAST_SECONDS", 0)
    results = bench("paired")
    assert [list(own["steps"]) for own in results] == [["two passes", "one batch", "paired"]] * 3
    assert [own["targets"][0]["at_most"] for own in results] == [1.05] * 3


def test_a_rival_rounds_the_input_of_q_k_and_v_once_as_videodit_does(monkeypatch):
    shapes = []
    rivals = {"rival": lambda rows: shapes.append(tuple(rows.shape)) or rows}
    monkeypatch.setattr(block, "installed_rivals", lambda compute: rivals)

    def race(contenders, *_, **__):
        contenders["rival"]()
        return {name: {"seconds": 1, "ratio": 1, "bytes": 1} for name in contenders}

    monkeypatch.setattr(block, "race", race)
    block.bench_block(block.WAN_1_3B, Compute.resolve("cpu", "fp32"), 24, 1, [block.QAT])
    # The inputs of q, k and v, of two output layers, of cross-attention's q, and of the FFN.
    assert shapes.count((24, 64)) == 5


def test_a_users_model_is_timed_in_each_precision(capsys):
    run = str(train("run", "trainer.max_steps=1").dir)
    assert main(["bench", run, "--rounds=2", "--json=out.json", "data.frames=9"]) == 0
    (found,) = json.loads(Path("out.json").read_text())
    assert list(found["steps"]) == ["dense", "int8", "fp8", "packed nvfp4"]
    assert "9x32x32" in found["title"] and "int8: INT8 W8A8, rotated" in capsys.readouterr().out
    assert main(["bench", run, "--only=qat"]) == main(["bench", run, "precision=int8"]) == 2


def test_the_quantizer_races_a_copy_of_the_weight_that_it_rounds(monkeypatch, capsys):
    outputs = []

    def race(contenders, compute, rounds):
        outputs.extend(run() for run in contenders.values())
        return summarise(dict(zip(contenders, [[0.5], [1.5]], strict=True)))

    monkeypatch.setattr(suites, "race", race)
    bench("quantizer")
    copy, (values, scale) = outputs
    assert copy.shape == (1, 128, 64)
    error = (values.float() * scale.view(-1, 1, 1) - copy).norm() / copy.norm()
    assert 0.08 < error < 0.11  # NVFP4's relative error on normal values is about 0.095
    assert "MISSED: the quantizer over a copy is 3.000" in capsys.readouterr().out


def test_bench_gives_fp4_attentions_time_and_memory_beside_sdpas(capsys):
    options = ["--tokens", "64", "--rounds", "1", "--compute-dtype", "fp32", "--json", "out.json"]
    assert main(["bench", "--only", "attention", "--accelerator", "cpu", *options]) == 0
    steps = json.loads(Path("out.json").read_text())[0]["steps"]
    gradients = 3 * 2 * 64 * 32 * 4
    assert gradients < steps["SDPA"]["bytes"] < steps["FP4 Q, K, P and V"]["bytes"]
    assert "over SDPA" in capsys.readouterr().out


def test_fused_rounding_races_its_reference():
    (result,) = bench("rounding")
    assert list(result["steps"]) == ["PyTorch", "fused"]


def test_a_save_with_checksums_races_one_without():
    (result,) = bench("save")
    assert list(result["steps"]) == ["safetensors' own", "with checksums"]


def test_bench_measures_the_data_path(monkeypatch, capsys):
    sizes = data.DataSizes(ClipShape(5, 32, 32, 16), ClipShape(9, 48, 64, 25), 4, 20, 30)
    monkeypatch.setattr(data, "REAL_SIZES", sizes)
    assert main(["bench", "--only", "data", "--rounds", "1", "--json", "out.json"]) == 0
    (result,) = json.loads(Path("out.json").read_text())
    assert list(result["encoded"]) == ["bare webdataset", "videodit"]
    assert list(result["decoding"]) == ["a plain PyAV loop", "videodit"]
    assert min(*result["scaling"].values(), *result["planning"].values()) > 0
    assert "30 shards" in capsys.readouterr().out


def test_sparse_attention_is_timed_beside_both_dense_ways():
    options = ["--only=sparse", "--tokens=256", "--rounds=1", "--json=out.json"]
    assert main(["bench", *options]) == 0
    (found,) = json.loads(Path("out.json").read_text())
    assert list(found["steps"]) == ["dense", "dense, by matrix products", "sparse"]
    q, k, v = torch.randn(3, 2, 3, 1500, 8)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    torch.testing.assert_close(sparse._DenseProducts()(q, k, v, None), wanted)
