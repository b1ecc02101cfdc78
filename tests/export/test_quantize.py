"""`videodit quantize`, and training on from what it makes."""

import json
import os
import re
import shlex
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import videodit
from tests.support.layouts import layouts
from tests.support.runs import SMALL, contents, listing, series, signal_at, train
from tests.support.tiers import tiers
from tests.support.videos import write_clips
from videodit.cli.main import main
from videodit.evaluation import report
from videodit.export.formats import ExportOptions
from videodit.models.nano import CosineCodec
from videodit.ptq import calibrate, own_samples
from videodit.ptq.export import calibrates
from videodit.ptq.own_samples import channel_weights, repeats
from videodit.quant.calibration import effort, stages
from videodit.quant.calibration.finished import FinishedParts

pytestmark = pytest.mark.usefixtures("no_dinov2", "short_efforts")
BASE = [*SMALL, "precision.compute_dtype=fp32"]
QUICK = ["--effort=quick", "--samples=3", "--seeds=0", "--dtype=fp32"]
FROM_PACKED = [*BASE, "precision=nvfp4_qat", "precision.start=0"]
UNCHECKED = [*FROM_PACKED, "validation.keep_best=false"]
TINY = ["data.frames=5", "data.height=64", "data.width=64", "validation.steps=3"]
TINY += ["precision.compute_dtype=fp32"]
WEIGHTS = "transformer/model.safetensors"


@pytest.fixture(scope="module")
def short_efforts():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(effort.EFFORTS, "quick", effort.Effort(16, 4096, 8))
        patch.setitem(effort.EFFORTS, "thorough", effort.Effort(16, 4096, 8, probes=4))
        patch.setitem(effort.EFFORTS, "standard", effort.Effort(16, 4096, 8, probes=4))
        yield


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    settings = ["trainer.max_steps=20", "validation.steps=8", "checkpoint.every=0"]
    return train(tmp_path_factory.mktemp("dense"), *settings, base=BASE).dir


@pytest.fixture(scope="module")
def packed(dense, short_efforts, tmp_path_factory):
    return quantize(dense, tmp_path_factory.mktemp("calibrated") / "packed")


def quantize(source, out, *more):
    assert main(["quantize", str(source), str(out), *QUICK, *more]) == 0
    return Path(out)


def record(folder):
    return json.loads(Path(folder, "videodit.json").read_text())


def pixels(source, *overrides, seeds=2, **options):
    model = videodit.load(source, overrides, **options)
    samples = [model.sample("an unseen prompt", seed=seed) for seed in range(seeds)]
    return torch.stack([each.pixels for each in samples]).float()


def tensors(folder):
    return {k: x.view(-1).view(torch.uint8) for k, x in load_file(Path(folder, WEIGHTS)).items()}


def assert_same_weights(one, other):
    torch.testing.assert_close(tensors(one), tensors(other), rtol=0, atol=0)


def test_its_samples_are_nearer_the_dense_ones_than_roundings(dense, packed, monkeypatch):
    # The errors here are smaller than one of a pixel's 256 levels, so keep the decoder's floats.
    monkeypatch.setattr("videodit.inference.generation.to_pixels", lambda x: x.clamp(-1, 1))
    wanted, found = pixels(dense, seeds=8), pixels(packed, seeds=8)
    rounded = pixels(dense, "precision=nvfp4_qat", "precision.start=0", seeds=8)
    assert (found - wanted).square().mean() < 0.7 * (rounded - wanted).square().mean()


def test_it_has_the_tensors_of_a_plain_packed_export_which_points_to_it(dense, packed, capsys):
    assert (
        main(
            ["export", str(dense), "plain", "--format=nvfp4", "--nearest", "--calibration-passes=1"]
        )
        == 0
    )
    assert "`videodit quantize` loses less" in capsys.readouterr().out
    ours, plain = (load_file(Path(folder, WEIGHTS)) for folder in (packed, "plain"))
    assert {k: (x.shape, x.dtype) for k, x in ours.items()} == {
        k: (x.shape, x.dtype) for k, x in plain.items()
    }
    assert listing(packed.parent) == ["packed"]


def test_the_served_model_has_the_error_that_calibration_measured(dense, tmp_path, monkeypatch):
    """So no code or scale is chosen again on the way through the file."""
    kept, sample = [], own_samples.sample_passes
    spy = lambda *arguments: kept.extend(sample(*arguments)) or kept  # noqa: E731
    monkeypatch.setattr("videodit.ptq.calibrate.sample_passes", spy)
    monkeypatch.setitem(effort.EFFORTS, "quick", effort.Effort(48, 4096, 8))  # to hold all 8 out
    out = quantize(dense, "out")
    denoiser, errors = videodit.load(out).denoiser, []
    for latents, sigma, conditions, velocity, _ in kept[2]["transformer"]:  # the last of --samples
        with torch.no_grad():
            found = denoiser("transformer", latents, sigma, conditions)["video"]
        errors.append((found - velocity["video"]).square().sum() / velocity["video"].square().sum())
    measured = record(out)["calibration"]["experts"]["transformer"]["error"]
    assert torch.stack(errors).mean() == pytest.approx(measured, rel=0.15)


def spoil_tuning(monkeypatch, factor, expert=0):
    """Make the tuning of one expert multiply what it tunes, and report no harm."""
    tuned, tune = [], stages.tune

    def spoil(tensors, *rest):
        errors = tune(tensors, *rest)
        for tensor in tensors.values() if len(tuned) == expert else ():
            tensor *= factor
        tuned.append(errors)
        return errors

    monkeypatch.setattr(stages, "tune", spoil)


@pytest.mark.parametrize("to", tiers(quick=["nvfp4"], ci=["fp8"], long=["int8"]))
def test_plain_rounding_is_exported_where_calibration_does_worse(dense, to, monkeypatch, capsys):
    spoil_tuning(monkeypatch, torch.nan if to == "fp8" else 2.0)
    out = quantize(dense, "out", f"--to={to}", "--format=comfyui")
    assert "only rounded to nearest" in capsys.readouterr().out
    assert record(out)["calibration"]["experts"]["transformer"]["exported"] == "rounded"
    rounded = [f"precision={to.replace('nvfp4', 'nvfp4_qat')}", "precision.compute_dtype=fp32"]
    rounded += ["precision.fused_scales=true"] * (to == "nvfp4")
    assert pixels(out, seeds=1).equal(pixels(dense, *rounded, seeds=1))


@pytest.mark.ci
def test_each_expert_keeps_what_does_better_for_it(tiny, monkeypatch):
    spoil_tuning(monkeypatch, 20.0, expert=1)
    out = quantize(tiny("t2v-a14b"), "out", *TINY)
    found = [each["exported"] for each in record(out)["calibration"]["experts"].values()]
    assert found == ["calibrated", "rounded"]


@pytest.mark.ci
def test_the_score_is_that_of_the_guided_velocity_on_prompts_that_were_not_fitted(
    tiny_wan, monkeypatch
):
    kept, sample = [], own_samples.sample_passes
    spy = lambda *arguments: kept.extend([arguments[2], sample(*arguments)]) or kept[-1]  # noqa: E731
    monkeypatch.setattr(calibrate, "sample_passes", spy)
    Path("prompts.txt").write_text("# a list\n[trigger] one --seed 7\ntwo\nthree\nfour\n")
    settings = [*TINY, "validation.guidance=4", "validation.negative_prompt=blurred"]
    out = quantize(tiny_wan, "out", "--prompts=prompts.txt", "data.trigger=ohwx", *settings)
    requests, samples = kept
    sampling, clips = requests.sampling, requests.clips
    assert [clip.caption for clip in clips] == ["ohwx one", "two", "three", "four", "four"]

    @torch.no_grad()
    def guided(model, clip, call):
        positive, negative = (
            model("transformer", call.latents, call.sigma, conditions)["video"]
            for conditions in (clip.conditions, clip.conditions | sampling.negative_text)
        )
        return negative + 4 * (positive - negative)

    models, errors = (videodit.load(out).denoiser, videodit.load(tiny_wan, settings).denoiser), []
    for clip, own in zip(clips[3:], samples[3:], strict=True):
        for call in own["transformer"]:
            found, wanted = (guided(model, clip, call) for model in models)
            errors.append((found - wanted).square().sum() / wanted.square().sum())
    facts = record(out)["calibration"]
    scored = facts["experts"]["transformer"]["unpaired_error"]["calibrated"]
    assert scored == pytest.approx(torch.stack(errors).mean().item(), rel=0.02)
    assert not any(text in json.dumps(facts) for text in ("/", "four", "blurred"))


@pytest.mark.ci
def test_nothing_is_exported_if_both_errors_are_absurd(tiny_wan, capsys):
    """Guidance here magnifies a tiny difference between two prompts, which rounding drowns."""
    Path("prompts.txt").write_text("a " * 40 + "b")
    negative = f"validation.negative_prompt={'a ' * 40}c"
    settings = [*TINY, "validation.steps=1", "data.height=128", "validation.guidance=1e4"]
    settings += [negative, "validation.paired=false", "--prompts=prompts.txt"]
    assert main(["quantize", str(tiny_wan), "out", *QUICK, *settings]) == 2
    assert "nothing is exported" in capsys.readouterr().err and not Path("out").exists()


def stop_after(part, monkeypatch, source, *more):
    save = FinishedParts.save

    def save_and_signal(self, name, tensors):
        save(self, name, tensors)
        if name == part:
            signal.raise_signal(signal.SIGUSR1)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(FinishedParts, "save", save_and_signal)
        quantize(source, "out", *more)


@pytest.mark.parametrize("changed", tiers(ci=["weights", "pictures"], long=["adapter"]))
def test_no_part_is_taken_up_after_what_it_was_made_from_has_changed(tiny, changed, monkeypatch):
    source = shutil.copytree(tiny("i2v"), "source")
    write_clips(Path("clips"), 2)
    name, files = "blocks.0.ffn.net.2", Path("source/transformer").glob("*.safetensors")
    file = next(file for file in files if f"{name}.weight" in load_file(file))
    weights = {key: x.clone() for key, x in load_file(file).items()}
    rows, columns = weights[f"{name}.weight"].shape

    def write_adapter():
        factors = {"lora_A": torch.randn(2, columns), "lora_B": torch.randn(rows, 2) / 100}
        save_file(
            {f"transformer.{name}.{k}.weight": x for k, x in factors.items()}, "a.safetensors"
        )
        os.utime("a.safetensors", (0, 0))

    write_adapter()
    settings = [*TINY, "data.val=clips", "--lora=a.safetensors"]
    stop_after("block-blocks.0", monkeypatch, source, *settings)
    if changed == "weights":
        weights[f"{name}.weight"].neg_()
        save_file(weights, file, {"format": "pt"})
    elif changed == "pictures":
        first, second = sorted(Path("clips").glob("*.mp4"))
        shutil.copy(first, second)
    else:
        write_adapter()
    assert_same_weights(quantize(source, "out", *settings), quantize(source, "fresh", *settings))


def parts():
    return {path: path.stat().st_mtime_ns for path in Path(".out.quantizing").glob("*/sample-*")}


def test_settings_that_change_no_sample_keep_the_samples(dense, monkeypatch, capsys):
    stop_after("sample-0", monkeypatch, dense)
    (first,) = parts().items()
    alike = ["--offload", "data.num_workers=3", "validation.clips=3", "--seeds=2"]
    stop_after("sample-1", monkeypatch, dense, *alike)
    assert first in parts().items() and "other settings" not in capsys.readouterr().out
    stop_after("sample-2", monkeypatch, dense, "--to=fp8")
    assert len(parts()) == 3 and first[1] in parts().values()
    for seed in (1, 2):
        stop_after("sample-0", monkeypatch, dense, f"validation.seed={seed}")
    assert "starts anew" in capsys.readouterr().out
    assert len(parts()) == 3 + 1 and len(list(Path(".out.quantizing").glob("*/"))) == 2


@pytest.mark.ci
def test_it_stays_with_the_checkpoint_that_it_began_with_while_that_is_kept(monkeypatch, capsys):
    settings = [*BASE, "validation.steps=8", "checkpoint.every=1", "checkpoint.keep=0"]
    train("run", "trainer.max_steps=1", base=settings)
    stop_after("sample-0", monkeypatch, "run")
    train("run", "trainer.max_steps=2", base=settings)
    stop_after("sample-1", monkeypatch, "run")
    assert "Going on with step 1" in capsys.readouterr().out and len(parts()) == 2
    shutil.move("run/checkpoints/step-000001", "pruned")
    stop_after("sample-0", monkeypatch, "run")
    assert "starts anew" in capsys.readouterr().out
    shutil.rmtree(next(Path(".out.quantizing").glob("2-*")))
    shutil.move("pruned", "run/checkpoints/step-000001")
    assert_same_weights(quantize("run", "out"), quantize("run/checkpoints/step-000001", "named"))
    assert record("out")["step"] == 1


def test_a_job_that_saves_nothing_in_three_launches_is_not_requeued(dense, monkeypatch, capsys):
    requeued, command = [], ["quantize", str(dense), "out", *QUICK]
    monkeypatch.setattr("videodit.cluster.placement.job_id", lambda: "7")
    monkeypatch.setattr("videodit.cluster.placement.job_state", lambda job: "RUNNING")
    monkeypatch.setattr("videodit.cluster.placement.requeue", requeued.append)
    encode = own_samples.Requests.encode
    signalled = lambda *given: signal.raise_signal(signal.SIGUSR1) or encode(*given)  # noqa: E731
    monkeypatch.setattr(own_samples.Requests, "encode", signalled)
    for _ in range(2):
        with pytest.raises(SystemExit):
            main(command)
    assert main(command) == 1 and requeued == ["7", "7"]
    assert "longer time limit" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("limited", "value", "words"),
    [
        ("videodit.ptq.plan.host_memory", 2**20, "of the host's 1 MiB"),
        ("videodit.ptq.work_folder.WorkFolder.free_bytes", 0, "make room"),
    ],
)
def test_what_would_not_fit_is_refused_before_it_samples(
    dense, limited, value, words, monkeypatch, capsys
):
    monkeypatch.setattr(limited, lambda *_: value)
    command = ["quantize", str(dense), "out", *QUICK]
    assert main(command) == 2 and listing(".") == []
    printed = capsys.readouterr()
    assert words in printed.err and all(word in printed.out for word in ("tuning", "hours", "disk"))
    assert main([*command, "--ignore-plan", "--check"]) == 0


@pytest.mark.ci
def test_one_file_for_comfyui_has_a_report_beside_it(dense):
    quantize(dense, "out.safetensors", "--format=comfyui", "--seeds=1", "--rank=2")
    found = json.loads(Path("out-report/report.json").read_text())
    assert found["calibrated"]["bytes"] > found["ptq"]["bytes"]  # by its branch
    assert not any(name.startswith(".") for name in listing("."))


@pytest.mark.ci
def test_an_export_that_awaits_its_report_counts_only_as_it_was_written(dense, monkeypatch, capsys):
    monkeypatch.setattr(report, "compare", lambda *_: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(SystemExit):
        quantize(dense, "out", "--seeds=1")
    assert listing(".") == [".out.quantized", ".out.quantizing", "out"]
    command = ["quantize", str(dense), "out", *QUICK]
    assert main([*command, "--format=comfyui"]) == 2
    assert main(["export", str(dense), "out", "--force"]) == 0
    assert main(command) == 2
    assert capsys.readouterr().err.count("add --force") == 2


@pytest.mark.ci
def test_a_model_with_no_data_gets_input_scales_from_its_own_samples(tiny_wan):
    words = ["--format=modelopt", "--transformer-only", "--calibration-passes=2", "precision=fp8"]
    assert main(["export", str(tiny_wan), "out", *words, *TINY]) == 0
    stored = load_file(next(Path("out/transformer").glob("*.safetensors")))
    scales = [float(x) for name, x in stored.items() if name.endswith("input_scale")]
    assert len(scales) == 20 and all(0 < scale < 0.1 for scale in scales)  # inputs far under 448


def test_a_task_with_pictures_asks_for_clips_if_the_model_names_none(tiny, capsys):
    assert main(["quantize", str(tiny("i2v")), "out", *QUICK]) == 2
    assert "add data.val=CLIPS" in capsys.readouterr().err


def test_a_model_is_not_rounded_again_to_the_format_that_it_has(packed, capsys):
    assert main(["quantize", str(packed), "out", *QUICK]) == 2
    assert "in nvfp4 already" in capsys.readouterr().err


@pytest.mark.ci
def test_a_thorough_effort_comes_nearer_the_dense_pixels_than_a_quick_one(monkeypatch):
    monkeypatch.setitem(effort.EFFORTS, "thorough", effort.Effort(16, 4096, 8, probes=32))
    # After only 20 steps all of a model's errors matter alike, and the probes win nothing.
    dense = train("dense", "trainer.max_steps=60", "validation.steps=8", base=BASE).dir
    models = dense, quantize(dense, "quick"), quantize(dense, "out", "--effort=thorough")
    monkeypatch.setattr("videodit.inference.generation.to_pixels", lambda x: x.clamp(-1, 1))
    wanted, quick, thorough = (pixels(each, seeds=12) for each in models)
    assert (thorough - wanted).square().mean() < 0.9 * (quick - wanted).square().mean()


def test_a_channel_weighs_as_much_as_its_band_shows_in_the_pixels():
    codec = CosineCodec()
    found = channel_weights(codec, torch.zeros(1, 40, 1, 8, 8)).flatten().square()
    variances = codec._still[1].flatten().square()  # the transform is orthogonal
    torch.testing.assert_close(found, (variances / variances.mean() + 0.05) / 1.05)


def test_a_longer_step_is_used_more_often():
    assert repeats([1.0, 0.9, 0.9, 0.7], [1.0, 0.9, 0.7, 0.0]) == [1, 1, 1, 4]


def test_its_codes_survive_every_later_export(packed, capsys):
    assert main(["export", str(packed), "dense"]) == 0
    assert "layers, calibrated" in capsys.readouterr().out
    assert main(["export", "dense", "again", "--format=nvfp4"]) == 0
    assert main(["export", str(packed), "comfy", "--format=comfyui"]) == 0
    assert_same_weights("again", packed)
    assert pixels("comfy").equal(pixels("dense"))  # both with the dynamic scales of calibration
    served = [
        videodit.load(each).denoiser.transformer.blocks[0].ffn.net[2] for each in (packed, "dense")
    ]
    assert (
        served[0].effective_weight().dequantize().equal(served[1].effective_weight().dequantize())
    )


def test_its_values_are_not_rounded_a_second_time(packed, capsys):
    assert main(["export", str(packed), "dense"]) == 0
    assert main(["export", "dense", "again", "--format=nvfp4", "precision=bf16"]) == 2
    assert "round it a second time" in capsys.readouterr().err


@pytest.mark.ci
def test_recomputing_large_activations_gives_the_same_file(dense, packed, monkeypatch):
    monkeypatch.setattr("videodit.ptq.calibrate._has_large_activations", lambda *_: True)
    assert_same_weights(quantize(dense, "out"), packed)


@pytest.mark.ci
def test_the_export_is_there_before_its_report_which_the_same_command_finishes(
    dense, packed, monkeypatch, capsys
):
    def full_disk(*arguments):
        raise OSError("no space left")

    command = ["quantize", str(dense), "out", *QUICK, "--seeds=1"]
    with monkeypatch.context() as patch:
        patch.setattr(report, "compare", lambda *_: signal.raise_signal(signal.SIGUSR1))
        with pytest.raises(SystemExit) as stop:
            main(command)
        assert stop.value.code == 138
        assert_same_weights("out", packed)
        monkeypatch.setattr("videodit.ptq.quantize.calibrate_saved", None)
        monkeypatch.setattr("videodit.evaluation.eval_set.EvalSet.sample", None)  # all are saved
        patch.setattr(report, "compare", full_disk)
        assert main(command) == 1
        assert "out is written, but its report is not" in capsys.readouterr().err
    assert main(command) == 0
    assert listing(".") == ["out", "out-report"]
    assert main(command) == 2


@pytest.mark.ci
def test_one_block_at_a_time_gives_the_same_file(dense, packed):
    assert_same_weights(quantize(dense, "out", "--offload"), packed)


@pytest.mark.parametrize("after", tiers(quick=["tuning"], ci=["sample-1", "block-blocks.0"]))
@pytest.mark.ci
def test_a_signalled_calibration_goes_on_to_the_same_file(dense, packed, after, monkeypatch):
    saves, save = [], FinishedParts.save

    def save_and_signal(self, name, tensors):
        save(self, name, tensors)
        saves.append(name)
        if saves.count(after) == 1 and name == after:
            signal.raise_signal(signal.SIGUSR1)

    monkeypatch.setattr(FinishedParts, "save", save_and_signal)
    with pytest.raises(SystemExit) as stop:
        quantize(dense, "out")
    assert stop.value.code == 138 and not Path("out").exists()
    assert_same_weights(quantize(dense, "out"), packed)
    assert saves.count("tuning") == effort.TUNING_ROUNDS
    assert len(saves) == 3 + 2 + 2 + effort.TUNING_ROUNDS  # samples, those for the score, blocks
    assert listing(".") == ["out"]


def budget_for_some_layers(dense, capsys):
    """A few kilobytes more than a refusal says that the smallest model takes."""
    assert main(["quantize", str(dense), "out", *QUICK, "--size=1KB"]) == 2
    return round(1e9 * float(re.search(r"takes (\S+)GB", capsys.readouterr().err)[1])) + 3000


@pytest.mark.ci
def test_a_size_budget_is_kept_and_lowers_the_error(dense, packed, capsys):
    budget = budget_for_some_layers(dense, capsys)
    out = quantize(dense, "out", f"--size={budget / 1e3}KB")
    assert (packed / WEIGHTS).stat().st_size < (out / WEIGHTS).stat().st_size <= budget
    dtypes = {x.dtype for name, x in load_file(out / WEIGHTS).items() if name.endswith("weight")}
    assert {torch.uint8, torch.float8_e4m3fn} <= dtypes
    errors = [
        record(each)["calibration"]["experts"]["transformer"]["error"] for each in (out, packed)
    ]
    assert errors[0] < errors[1]
    assert (pixels(out) - pixels(dense)).abs().mean() < (
        pixels(packed) - pixels(dense)
    ).abs().mean()


@pytest.mark.ci
def test_the_report_scores_prompts_that_calibration_did_not_see(dense, capsys):
    Path("prompts.txt").write_text("one\ntwo\nthree\n<b>four</b>\n")
    out = quantize(dense, "out", "--prompts=prompts.txt", "--seeds=2", "--format=comfyui")
    found = json.loads(Path("out-report/report.json").read_text())
    assert found["fp8"]["psnr"] > found["calibrated"]["psnr"] > found["ptq"]["psnr"]
    page = Path("out-report/report.html").read_text()
    assert "&lt;b&gt;four" in page and "three" not in page
    assert listing(out) == ["README.md", "model.folds", "model.safetensors", "videodit.json"]
    assert str(dense.parent) not in page + json.dumps(found)
    printed = capsys.readouterr().out
    assert found["verdict"] in printed and "out-report/report.html" in printed
    quantize(dense, "out", "--force")
    assert listing(".") == ["out", "prompts.txt"]  # that report was of another export


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("t2v-a14b", ["validation.steps=4"]),
        *(
            pytest.param(*case, marks=pytest.mark.ci)
            for case in [("2.3", []), ("i2v", ["data.val=clips"]), ("t2v", ["--to=fp8"])]
        ),
        pytest.param("vace", ["data.train=clips"], marks=pytest.mark.long),
    ],
)
@pytest.mark.ci
def test_a_pretrained_model_needs_no_clip_but_for_its_pictures(kind, overrides, tiny, tiny_ltx2):
    source = tiny_ltx2(kind) if kind[0] == "2" else tiny(kind)
    write_clips(Path("clips"), 2)
    size = [
        f"data.frames={9 if kind[0] == '2' else 5}",
        "data.height=64",
        "data.width=64",
        "validation.steps=3",
    ]
    out = quantize(source, "out", *size, "precision.compute_dtype=fp32", *overrides)
    model, found = videodit.load(out), record(out)["calibration"]["experts"]
    assert found.keys() == model.config.model.experts().keys()
    assert all(0 < each["error"] < 0.05 and each["kept"]["mean folds"] for each in found.values())
    assert all(each["exported"] == "calibrated" for each in found.values())
    if not any("=clips" in word for word in overrides):
        assert (model.sample("a prompt").sound is not None) == (kind[0] == "2")


@pytest.mark.ci
def test_a_lora_is_calibrated_with_its_base_or_runs_beside_it(dense, packed):
    settings = ["adapter=lora", f"init_from={dense}", "optim.lr=0.02", "validation.steps=8"]
    adapter = train("lora", *settings, base=BASE).dir / "export/adapter.safetensors"
    wanted = pixels(dense, lora=[adapter])
    with_lora = pixels(quantize(dense, "out", f"--lora={adapter}"))
    for found in (with_lora, pixels(packed, lora=[adapter])):
        assert (found - wanted).abs().mean() < (pixels(packed) - wanted).abs().mean() / 2


@pytest.mark.parametrize("layout", [pytest.param([], id="single"), *layouts(long="ddp")])
@pytest.mark.ci
def test_a_dense_run_is_calibrated_once_for_all_its_fp4_formats(layout):
    settings = [*BASE, "adapter=lora", *layout, "callbacks.export.formats=[nvfp4,modelopt]"]
    train("run", "validation.steps=8", base=settings)
    assert record("run/export-nvfp4")["calibration"] == record("run/export-modelopt")["calibration"]
    assert record("run/export-nvfp4")["calibration"]["experts"]
    before = contents("run/export-nvfp4")
    train("run", "validation.steps=8", base=settings)
    assert contents("run/export-nvfp4") == before


def test_exporting_a_dense_model_to_fp4_is_what_quantize_makes(dense, packed, monkeypatch, capsys):
    monkeypatch.setitem(effort.EFFORTS, "standard", replace(effort.EFFORTS["quick"], samples=3))
    assert main(["export", str(dense), "out", "--format=nvfp4"]) == 0
    assert_same_weights("out", packed)
    assert listing(".") == ["out"]
    for source, words, fix in [
        (dense, ["--format=nvfp4", "--calibration-passes=1"], "add --nearest"),
        (dense, ["--nearest"], "--nearest has no effect"),
        (packed, ["--format=comfyui", "--nearest"], "remove --nearest"),
    ]:
        assert main(["export", str(source), "refused", *words]) == 2
        assert fix in capsys.readouterr().err


def test_a_checkpoint_from_before_qat_began_counts_as_dense():
    train("run", "precision=nvfp4_qat", "precision.start=2", "trainer.max_steps=3", base=BASE)
    options = ExportOptions(format="packed")
    before, after = (videodit.load(f"run/checkpoints/step-00000{n}").saved for n in (2, 3))
    assert calibrates(before, options) and not calibrates(after, options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--size=1KB"], "the smallest model takes"),
        (["--size=1KB", "--check"], "the smallest model takes"),
        (["--lora=missing.safetensors", "--check"], "missing.safetensors"),
        (["--size=1GB"], "every layer to stay dense"),
        (["--samples=1"], "use at least 2"),
        (["--samples=1000000000"], "at most 10000"),
        (["--prompts=empty.txt"], "has no prompts"),
        (["--samples=2", "validation.steps=1"], "too few to calibrate"),
    ],
)
def test_what_cannot_be_calibrated_is_refused(dense, arguments, message, capsys):
    Path("empty.txt").touch()
    assert main(["quantize", str(dense), "out", *QUICK, *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


@pytest.mark.parametrize("adapter", tiers(quick=["none"], ci=["lora"]))
def test_qat_at_a_rate_of_zero_ends_with_the_calibrated_codes(packed, adapter):
    settings = [f"init_from={packed}", "optim.lr=0", f"adapter={adapter}", "trainer.max_steps=2"]
    settings += ["adapter.rounding=merged"] if adapter == "lora" else []
    train("run", *settings, "optim.fixed_codes=false", base=UNCHECKED)
    assert main(["export", "run", "out", "--format=nvfp4", "--calibration-passes=1"]) == 0
    ours, theirs = (
        {k: x for k, x in tensors(f).items() if "input" not in k} for f in ("out", packed)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_qats_first_forward_pass_is_the_calibrated_models(packed, capsys):
    watched = ["validation.every=1", "validation.loss_clips=1", "trainer.max_steps=1"]
    first = series(train("run", f"init_from={packed}", *watched, base=UNCHECKED).dir, "val/loss")[0]
    assert main(["evaluate", str(packed), "validation.loss_clips=1", "--out=scores.json"]) == 0
    assert first == pytest.approx(json.loads(Path("scores.json").read_text())["loss"], rel=2e-3)


@pytest.mark.parametrize(
    "layout", [pytest.param([], id="single"), *layouts(ci="fsdp", long="zero2")]
)
def test_qat_from_a_calibrated_model_resumes_with_its_scales(dense, packed, layout):
    settings = [
        *UNCHECKED,
        "optim.fixed_codes=false",
        f"init_from={packed}",
        "data.global_batch_size=2",
        "trainer.max_steps=4",
    ]
    settings += [
        "method.teacher_weight=1",
        f"roles.teacher.init_from={dense}",
        "precision.damping=100",
    ]
    with pytest.raises(SystemExit):
        train("run", *layout, signal_at(2, "SIGTERM"), base=settings)
    train("run", base=settings)
    assert series("run") == pytest.approx(
        series(train("whole", base=settings).dir), rel=0.05 * bool(layout)
    )
    scales = load_file("run/export/transformer.recipe.safetensors")[
        "blocks.0.attn1.to_q.weight_scales"
    ]
    assert scales.view(-1).equal(tensors(packed)["blocks.0.attn1.to_q.weight_scale"])


def taught(dense, packed):
    """Teacher QAT on prompts, with guidance and a negative prompt."""
    Path("prompts.txt").write_text("\n".join(f"a {n} thing" for n in ("red", "blue", "big", "old")))
    return [
        *(word for word in FROM_PACKED if not word.startswith(("data.demo", "callbacks"))),
        *(f"init_from={packed}", f"roles.teacher.init_from={dense}", "method.teacher_weight=1"),
        *("data.train=prompts.txt", "data.global_batch_size=2", "trainer.max_steps=4"),
        *("validation.every=2", "validation.clips=1", "validation.guidance=3"),
        *("validation.negative_prompt=blurred", "log.sample_keys=true"),
    ]


def changed_tensors(one, other):
    ours, theirs = tensors(one), tensors(other)
    return {k for k in theirs if not k.endswith("input_scale") and not ours[k].equal(theirs[k])}


def test_qat_that_does_harm_exports_its_start(dense, packed, capsys):
    train("run", "optim.relative_lr=0.5", base=taught(dense, packed))
    errors = series("run", "val/held_out_error")
    assert errors[0] < min(errors[2], errors[4])
    assert "keeps the START" in " ".join(capsys.readouterr().out.split())
    assert not changed_tensors("run/export-nvfp4", packed)
    assert main(["export", "run", "out", "--format=nvfp4", "--calibration-passes=1"]) == 0
    assert not changed_tensors("out", packed)
    trained_on = {key for keys in series("run", "data/keys").values() for key in keys}
    assert len(trained_on) == 3  # of the four prompts


@pytest.mark.parametrize(
    "layout", [pytest.param([], id="single"), *layouts(ci="fsdp", long="zero2 zero3")]
)
def test_fixed_codes_resume_and_export_their_best_step(dense, packed, layout):
    """Its biases are spoilt, so that a few steps are sure to help."""
    shutil.copytree(packed, "spoilt")
    weights = load_file(Path(packed, WEIGHTS))
    save_file(weights | {"proj_out.bias": weights["proj_out.bias"] + 1}, Path("spoilt", WEIGHTS))
    edited = record("spoilt") | {"checksum": None, "files": {}}
    Path("spoilt/videodit.json").write_text(json.dumps(edited))
    settings = [*taught(dense, "spoilt"), "optim.relative_lr=0.05", "optim.weight_decay=0"]
    with pytest.raises(SystemExit):
        train("run", *layout, signal_at(3, "SIGTERM"), base=settings)
    train("run", base=settings)
    train("whole", base=settings)
    for key in ("train/loss", "val/held_out_error"):
        assert series("run", key) == pytest.approx(series("whole", key), rel=0.02 * bool(layout))
    assert record("run/export-nvfp4")["held_out"]["best_step"] == 4
    changed = changed_tensors("run/export-nvfp4", "spoilt")
    assert "proj_out.bias" in changed and "blocks.0.scale_shift_table" in changed
    assert not [k for k in changed if "weight" in k and weights[k].ndim != 1]
    # Adam moves each value by at most about its rate, which is 0.05 of an RMS of 1.
    moved = weights["proj_out.bias"] + 1 - load_file(f"run/export-nvfp4/{WEIGHTS}")["proj_out.bias"]
    assert moved.mean() == pytest.approx(sum(series("run", "train/lr").values()), rel=0.25)


@pytest.mark.ci
@pytest.mark.parametrize("layout", [pytest.param([], id="single"), *layouts(long="fsdp")])
def test_qat_trains_a_branch_and_its_export_keeps_the_codes_and_folds(dense, layout):
    quantize(dense, "packed", "--rank=2")
    settings = taught(dense, "packed")
    with pytest.raises(SystemExit):
        train("run", *layout, signal_at(3, "SIGTERM"), base=settings)
    shutil.move("packed", "moved")  # a resume needs nothing of it
    train("run", base=settings)
    start, expert = videodit.load("moved").saved, "transformer"
    latest = load_file("run/checkpoints/step-000004/student/transformer.safetensors")
    layer = "blocks.0.ffn.net.2"
    assert not latest[f"{layer}.branch.up"].equal(start.branch(expert)[f"{layer}.lora.up"])
    best = videodit.load("run").saved.branch(expert)
    shipped = videodit.load("run/export-nvfp4").saved
    torch.testing.assert_close(shipped.branch(expert), best, rtol=2**-8, atol=0)
    assert start.folds(expert) and best.keys() == start.branch(expert).keys()
    torch.testing.assert_close(shipped.folds(expert), start.folds(expert), rtol=0, atol=0)
    for name in (f"{key.removesuffix('.lora.up')}.weight" for key in best if key.endswith("up")):
        ours, theirs = (each.weights(expert)[name]().dequantize() for each in (shipped, start))
        assert ours.equal(theirs)


@pytest.mark.parametrize(
    ("overrides", "fix"),
    [
        (["validation.keep_best=auto"], "validation.keep_best=false"),
        (["optim.lr=1e-4"], "set optim.relative_lr"),
        (["optim.fixed_codes=false", "optim.relative_lr=0.1"], "use optim.lr"),
        (["precision.start=2"], "precision.start=0"),
        (["precision.layers=ffn"], "precision.layers=null"),
        (["method.teacher_weight=1"], "roles.teacher.init_from"),
    ],
)
def test_a_run_that_would_lose_the_calibration_is_refused(packed, overrides, fix):
    with pytest.raises(videodit.UserError, match=fix):
        train("run", f"init_from={packed}", *overrides, base=UNCHECKED)


@pytest.mark.ci
def test_the_settings_that_a_refusal_names_can_be_pasted(dense, capsys):
    out = quantize(dense, "out", f"--size={budget_for_some_layers(dense, capsys) / 1e3}KB")
    settings = [*UNCHECKED, f"init_from={out}", "trainer.max_steps=1"]
    with pytest.raises(videodit.UserError, match="other layers: use") as refusal:
        train("run", base=settings)
    assert (
        train("run", *shlex.split(str(refusal.value).split(": use ")[1]), base=settings).step == 1
    )


def test_distillation_refuses_a_calibrated_teacher_before_it_trains(packed, capsys):
    assert main(["distill", *SMALL, f"init_from={packed}", "run.dir=run"]) == 2
    assert "name the dense model in roles.teacher.init_from" in capsys.readouterr().err
    assert not Path("run").exists()


def test_sensitivity_ranks_a_model_with_no_run_near_what_each_layer_really_costs(tiny_wan):
    four = ["precision=nvfp4_qat", "precision.layers=ffn"]
    assert main(["sensitivity", str(tiny_wan), *TINY, *four, "--keep=3", "--out=out"]) == 0
    found = json.loads(Path("out/sensitivity.json").read_text())
    # One layer is left, so its measured error stands beside its estimate.
    (last,) = found["layers"].keys() - found["kept"]
    assert found["layers"][last] == pytest.approx(found["without_worst"], rel=0.4)
    total = sum(error**2 for error in found["layers"].values()) ** 0.5
    assert total == pytest.approx(found["everything"], rel=0.4)
