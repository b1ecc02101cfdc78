import pytest
import torch
from diffusers import WanTransformer3DModel
from lightning.pytorch import Callback
from safetensors.torch import load_file

from tests.support.fp4 import relative_error
from tests.support.runs import QAT, SHORT, series, train
from tests.support.videos import tar_folder, write_clips
from videodit.core.errors import RunError
from videodit.core.seeding import Slot
from videodit.models.nano import CosineCodec
from videodit.optim import lr_factor


class Spy(Callback):
    batches, module = None, None

    def on_train_batch_start(self, trainer, module, batch, index):
        Spy.module, Spy.batches = module, [*(Spy.batches if index else []), *batch]


SPY = f"+callbacks.spy._target_={__name__}.Spy"


def exported(run_dir):
    return WanTransformer3DModel.from_pretrained(f"{run_dir}/export/transformer")


def test_against_a_plain_loop_on_stock_diffusers(tiny_wan):
    settings = ["precision=fp32", "optim.lr=1e-3", "optim.max_grad_norm=0.5", "method.shift=5"]
    train(
        "run", f"model.pretrained={tiny_wan}", *settings, "optim.weight_decay=0.1", SPY, base=SHORT
    )
    model = WanTransformer3DModel.from_pretrained(tiny_wan / "transformer")
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    for step, batch in enumerate(Spy.batches, start=1):
        clean, slot = batch.latents["video"], Slot(0, step, 0)
        noise = torch.randn(clean.shape, generator=slot.generator("video noise"))
        sigma = 5 * slot.uniform("sigma") / (1 + 4 * slot.uniform("sigma"))
        noisy, timestep = clean.lerp(noise, sigma), torch.tensor([1000 * sigma])
        velocity = model(noisy, timestep, batch.conditions["text"]).sample
        loss = torch.nn.functional.mse_loss(velocity, noise - clean)
        loss.backward()
        largest = max(p.grad.abs().max() for p in model.parameters())
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.param_groups[0]["lr"] = 1e-3 * min(1, step / 2)
        optimizer.step()
        optimizer.zero_grad()
        assert norm > 0.5
        for key, value in {"loss": loss, "grad_norm": norm, "max_abs_grad": largest}.items():
            assert series("run", f"train/{key}")[step] == pytest.approx(value.item(), rel=1e-4)
    assert step == 6
    found, expected = (
        torch.cat([p.flatten() for p in m.parameters()]) for m in (exported("run"), model)
    )
    assert relative_error(found, expected) < 1e-4


def test_stock_diffusers_loads_the_export_and_gives_the_trainers_dense_output():
    train("run", *QAT, "precision.compute_dtype=fp32", SPY)
    stock, report = WanTransformer3DModel.from_pretrained(
        "run/export/transformer", output_loading_info=True
    )
    assert not any(report.values())
    batch, student = Spy.batches[0], Spy.module.student
    expected = stock(batch.latents["video"], torch.tensor([500.0]), batch.conditions["text"]).sample
    errors = {}
    for quantized in (False, True):
        with student.quantizing(quantized):
            found = student("transformer", batch.latents, torch.tensor([0.5]), batch.conditions)
        errors[quantized] = relative_error(found["video"], expected)
    assert errors[False] < 1e-5 < 1e-3 < errors[True]


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_master_weights_are_fp32_under_any_compute_dtype(dtype, capsys):
    train("run", *QAT, f"precision.compute_dtype={dtype}")
    weights = load_file("run/checkpoints/step-000006/student/transformer.safetensors")
    assert {tensor.dtype for tensor in weights.values()} == {torch.float32}
    assert not torch.equal(
        weights["proj_out.weight"], weights["proj_out.weight"].bfloat16().float()
    )
    assert f"compute     {dtype}" in capsys.readouterr().out


@pytest.mark.parametrize("start", ["3", "0.5"])
def test_a_delayed_start_trains_as_the_dense_twin_until_then_and_says_so(start, capsys):
    train("dense")
    train("qat", "precision=nvfp4_qat", f"precision.start={start}")
    same = [series("qat")[step] == series("dense")[step] for step in range(1, 7)]
    assert same == [True] * 3 + [False] * 3
    assert "trains dense for 3 steps first" in capsys.readouterr().out


@pytest.mark.parametrize(
    "override",
    [
        "validation.every=2",
        "trainer.activation_checkpointing=full",
        "checkpoint.every=0",
        "data.keep_encoded=0 data.num_workers=0",
        "data.keep_encoded=0 data.num_workers=2",
    ],
)
def test_settings_outside_the_runs_identity_leave_the_losses_unchanged(override, tmp_path):
    shared = [
        "precision=nvfp4_qat",
        "precision.start=2",
        f"data.train={write_clips(tmp_path / 'c', 3)}",
    ]
    train("a", *shared)
    train("b", *shared, *override.split())
    assert series("a") == series("b")


@pytest.mark.parametrize(("precision", "tolerance"), [(["precision=fp32"], 1e-5), (QAT, 2e-2)])
def test_a_batch_of_two_equals_accumulating_two(tmp_path, precision, tolerance):
    shared = [*precision, f"data.train={write_clips(tmp_path / 'c', 3)}", "log.sample_keys=true"]
    train("batch", *shared, "data.batch_size=2")
    train("accumulated", *shared, "data.global_batch_size=2")
    assert series("batch", "data/keys") == series("accumulated", "data/keys")
    for key in ("train/loss", "train/grad_norm"):
        assert series("batch", key) == pytest.approx(series("accumulated", key), rel=tolerance)


def test_brace_patterns_are_mixed_by_weight_sample_by_sample(tmp_path):
    for name, prefix in [("a-000", "p"), ("a-001", "q"), ("b-000", "z")]:
        tar_folder(tmp_path / f"{name}.tar", write_clips(tmp_path / prefix, 3, prefix))
    patterns = "data.train=a-{000..001}.tar, b-{000..000}.tar"
    train("run", patterns, "data.weights=[3,1]", "trainer.max_steps=8", "log.sample_keys=true")
    names = sorted(name for keys in series("run", "data/keys").values() for name in keys)
    assert names[:6] == ["p0", "p1", "p2", "q0", "q1", "q2"]
    assert [name[0] for name in names[6:]] == ["z", "z"]


def test_an_overfit_run_encodes_its_clip_once(monkeypatch):
    calls, encode = [], CosineCodec.encode
    monkeypatch.setattr(CosineCodec, "encode", lambda *a: calls.append(1) or encode(*a))
    train("run", "validation.every=2")
    assert len(calls) == 1


def test_a_diverging_run_stops_before_it_saves_anything_broken(tmp_path):
    with pytest.raises(RunError, match=r"try a lower optim\.lr"):
        train("run", "optim.lr=1e15", "checkpoint.every=1", "checkpoint.keep=0")
    saved = list(tmp_path.glob("run/checkpoints/*/student/*.safetensors"))
    assert saved
    assert all(t.isfinite().all() for file in saved for t in load_file(file).values())
    assert not (tmp_path / "run" / "export").exists()


def test_the_rate_rises_holds_and_falls():
    factors = [lr_factor(step, 10, warmup_steps=2, decay_fraction=0.4) for step in range(1, 11)]
    assert factors == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert lr_factor(10, 10, warmup_steps=0, decay_fraction=0) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("pretrained", [False, True])
def test_a_gpu_trains_as_the_cpu_does(tiny_wan, pretrained):
    """Tightly in fp32. Under QAT a last-bit difference flips codes, so samples drift apart."""
    shared = [f"model.pretrained={tiny_wan}"] * pretrained + ["validation.every=3"]
    for device in ("cpu", "cuda"):
        for name, precision in [("fp32", ["precision=fp32"]), ("qat", QAT)]:
            train(
                f"{name}-{device}", *shared, *precision, f"trainer.accelerator={device}", base=SHORT
            )
    for key, tolerance in [("train/loss", 2e-3), ("val/ms_ssim", 5e-3)]:
        assert series("fp32-cuda", key) == pytest.approx(series("fp32-cpu", key), abs=tolerance)
    assert series("qat-cuda") == pytest.approx(series("qat-cpu"), rel=0.02)
