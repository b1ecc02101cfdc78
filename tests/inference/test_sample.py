import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import save_file
from transformers import Dinov2Config, Dinov2Model

import videodit
from tests.support.conditions import picture
from tests.support.layouts import free_port
from tests.support.runs import SMALL, listing, series, train
from tests.support.sounds import sound_track
from tests.support.videos import decode, write_clips, write_image, write_video
from videodit.cli.main import main
from videodit.inference.activation_scales import ActivationMeter
from videodit.inference.loading import load_denoiser
from videodit.lora.adapter import AdapterFile
from videodit.media.similarity import movement

CI = pytest.mark.ci
STATIC = ("precision.activation_scale=static", "precision.static_start=1")


def pixels(source, *overrides, prompt="a cat", lora=(), **options):
    return videodit.load(source, overrides, lora=lora).sample(prompt, **options).pixels


def evaluated(source, *words):
    Path("scores.json").unlink(missing_ok=True)
    assert main(["evaluate", str(source), *words, "--out=scores.json"]) == 0
    return json.loads(Path("scores.json").read_text())


@pytest.mark.parametrize(
    "kind", ["t2v", pytest.param("2.0", marks=CI), pytest.param("t2v-a14b", marks=CI)]
)
def test_every_format_scores_exactly_what_validation_logged(run, kind):
    trained = run(kind, *["model.train_experts=low_noise"] if "a14b" in kind else STATIC)
    logged = {key: series(trained, f"val/{key}")[2] for key in ("ms_ssim", "ssim", "psnr", "loss")}
    assert main(["export", str(trained), "packed", "--format=nvfp4"]) == 0
    assert (
        main(["export", str(trained), "comfy.safetensors", "--format=comfyui", "--dtype=fp32"]) == 0
    )
    sources = [trained, trained / "export", "packed", next(Path().glob("comfy*.safetensors"))]
    if "a14b" in kind:  # its scales are dynamic, and that layout has only static ones
        sources.remove("packed")
    (clips,) = yaml.safe_load((trained / "config.yaml").read_text())["data"]["train"]
    given = [f"data.train={clips}"]  # an export names no clips
    for source in sources:
        assert evaluated(source, *given).items() >= logged.items(), source
    assert evaluated("packed", *given) == evaluated("packed", *given, "--offload")
    assert evaluated(trained, "precision=bf16")["loss"] != logged["loss"]


def test_a_packed_export_serves_static_scales_and_holds_no_dense_weight(run):
    assert main(["export", str(run()), "packed", "--format=nvfp4"]) == 0
    model = videodit.load("packed")
    assert "20 quantized layers: NVFP4 W4A4, static scales" in model.describe()
    assert not any("to_q.weight" in name for name, _ in model.denoiser.named_parameters())
    served, dynamic = model.sample("a cat").pixels, pixels(run())
    assert torch.equal(served, pixels(run(), "precision.activation_scale=static", STATIC[1]))
    dense = pixels(run(), "precision=bf16").float()
    assert not torch.equal(served, dynamic)
    assert 0 < (served - dense).norm() < 1.5 * (dynamic - dense).norm()


@pytest.mark.parametrize("offload", ["blocks", "disk"])
@pytest.mark.parametrize("form", [pytest.param("diffusers", marks=CI), "nvfp4"])
def test_offloaded_blocks_give_the_same_bits_with_an_adapter_in_bf16(run, form, offload):
    assert main(["export", str(run()), "out", f"--format={form}"]) == 0
    key = "transformer.blocks.0.ffn.net.2.lora_"
    factors = {f"{key}A.weight": torch.randn(2, 64), f"{key}B.weight": torch.randn(32, 2)}
    save_file(factors, "lora.safetensors")
    model = videodit.load("out", ["precision.compute_dtype=bf16"], lora="lora.safetensors")
    expected = model.sample("a cat").pixels

    scales = ActivationMeter(model.saved, model.compute).scales() if form == "nvfp4" else {}
    adapters = [AdapterFile(path="lora.safetensors")]
    model.denoiser = load_denoiser(
        model.saved, model.compute, scales, adapters=adapters, offload=offload
    )
    assert torch.equal(model.sample("a cat").pixels, expected)
    query = model.denoiser.transformer.blocks[0].attn1.to_q
    held = [name for name, _ in [*query.named_parameters(), *query.named_buffers()]]
    assert (held == ["bias"]) == (offload == "disk")


@pytest.mark.parametrize("offload", [False, pytest.param(True, marks=CI)])
def test_dense_steps_are_those_of_the_weight_only_model_and_the_others_stay_in_fp4(run, offload):
    def velocities(model, **options):
        calls = []
        hook = model.denoiser.register_forward_hook(lambda _, *both: calls.append(both))
        model.sample("a cat", steps=4, guidance=2, paired=False, **options)
        hook.remove()
        return calls

    model, plain = videodit.load(run(), offload=offload), videodit.load(run())
    weight_only = videodit.load(run(), ["precision.weight_only=true"])
    calls = velocities(model, dense_first_steps=2, dense_last_steps=1)
    for other, steps in [(weight_only, [0, 1, 3]), (plain, [2])]:
        with torch.no_grad():
            same = [torch.equal(other.denoiser(*given)["video"], v["video"]) for given, v in calls]
        assert same == [step in steps for step in range(4) for _ in "+-"]
    assert torch.equal(model.sample("a cat").pixels, plain.sample("a cat").pixels)


@pytest.mark.ci
def test_a_runs_dense_steps_reach_its_export_and_its_report_and_leave_with_its_precision(
    run, tiny_wan
):
    trained = run("t2v", *STATIC, "validation.dense_first_steps=1")
    logged = series(trained, "val/ms_ssim")[2]
    assert main(["compare", str(tiny_wan), str(trained), "--out=report", "--seeds=1"]) == 0
    report = json.loads(Path("report/report.json").read_text())
    clips = f"data.train={videodit.load(trained).config.data.train[0]}"  # an export names none
    assert report["qat"]["ms_ssim"] == evaluated("report/qat", clips)["ms_ssim"] == logged
    assert evaluated("report/qat", clips, "validation.dense_first_steps=0")["ms_ssim"] != logged
    spared = [key for key in report["arms"] if "on 1 of 2 steps" in report[key]["served"]]
    assert spared == ["ptq", "qat", "qat_unpaired"]
    assert videodit.load(trained, ["precision=bf16"]).config.validation.dense_first_steps == 0


@pytest.mark.ci
def test_each_setting_changes_the_video(run):
    model, settings = videodit.load(run()), {"steps": 12, "shift": 12}
    plain = model.sample("a cat", **settings).pixels
    assert torch.equal(plain, model.sample("a cat", **settings).pixels)
    changes = {
        "seed": 1,
        "steps": 11,
        "solver": "euler",
        "guidance": 2,
        "guidance_rescale": 1,
        "negative_prompt": "dull",
    }
    for change in [*changes.items(), ("cache", "cfg"), ("cache", "sen")]:
        assert not torch.equal(plain, model.sample("a cat", **settings | dict([change])).pixels), (
            change
        )
    assert model.sample(frames=9, height=48, width=16).pixels.shape == (9, 48, 16, 3)


@CI
@pytest.mark.parametrize(("kind", "width"), [("t2v", 320), ("2.0", 640), ("2.0", 928)])
def test_tiled_decoding_gives_nearly_the_same_picture(run, kind, width):
    whole, tiled = (
        pixels(run(kind), frames=1, width=width, tiled_decoding=t).float() for t in (False, True)
    )
    assert 0 < (whole - tiled).abs().mean() < 0.5 * whole.std()


def test_a_file_of_prompts_gives_a_video_each_with_its_sound(run, capsys):
    Path("prompts.txt").write_bytes("\ufeff# pets\r\na cat\r\n\r\n../a <dog>\r\n".encode())
    command = ["sample", str(run("2.0")), "--prompts=prompts.txt", "--out=videos"]
    assert main(command) == 0
    assert listing("videos") == ["00-a_cat.mp4", "01-_a_dog_.mp4"]
    assert decode("videos/00-a_cat.mp4").shape == (9, 64, 64, 3)
    assert sound_track("videos/00-a_cat.mp4")[1] == 24_000
    assert main([*command, "--seed=1"]) == 2 and "add --force" in capsys.readouterr().err


@CI
def test_pretrained_models_take_their_images_and_controls(tiny, tiny_ltx2):
    first, last = write_image(Path("a.png"), "red"), write_image(Path("b.png"), "blue")
    size = {"frames": 9, "height": 64, "width": 64, "steps": 1, "guidance": 1}
    video = write_video(Path("control.mp4"), [picture(0)] * 16)
    for source, one, other in [
        (tiny("i2v"), {"images": [first]}, {"images": last}),
        (tiny("flf2v"), {"images": [first, last]}, {"images": [first, first]}),
        (tiny("vace"), {"control": video, "mask": first}, {"references": [first]}),
        (tiny_ltx2("2.0"), {}, {"images": [first]}),
    ]:
        model = videodit.load(source)
        a, b = (model.sample("a cat", **size, **given).pixels for given in (one, other))
        assert a.shape == b.shape == (9, 64, 64, 3) and not torch.equal(a, b)
    assert videodit.load("i2v-a14b").config.task.label == "i2v"
    assert videodit.load("Lightricks/LTX-2").config.model.variant == "19b"


@CI
def test_several_adapters_act_at_their_scales_on_their_own_experts(tiny):
    def adapter(name, scale=1.0):
        random, key = torch.Generator().manual_seed(0), "transformer.blocks.0.ffn.net.2.lora_"
        a, b = torch.randn(2, 64, generator=random), torch.randn(32, 2, generator=random)
        save_file({f"{key}A.weight": a, f"{key}B.weight": b * scale}, name)
        return name

    def sampled(*files):
        size = ["--frames=1", "--height=32", "--width=32", "--steps=4", "--out=out.png", "--force"]
        assert (
            main(
                [
                    "sample",
                    str(tiny("t2v-a14b")),
                    "--prompt=a",
                    *size,
                    *(f"--lora={f}" for f in files),
                ]
            )
            == 0
        )
        return Image.open("out.png").tobytes()

    high, low = adapter("a_high_noise.safetensors"), adapter("a_low_noise.safetensors")
    assert len({sampled(), sampled(high), sampled(low), sampled(high, low)}) == 4
    assert sampled(f"{high}:0.5") == sampled(adapter("b.safetensors", 0.5) + ":1:high_noise")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("RUN", "add --prompt TEXT"),
        ("RUN --prompt=a --frames=4", "does not fit Wan"),
        ("RUN --prompt=a --out=a.gif", "should end in .mp4"),
        ("RUN --prompt=a --image=a.png", "task=t2v has no use for an image"),
        ("RUN --prompt=a --guidance=1 --cache=cfg", "has no effect without guidance"),
        ("RUN --prompt=a --guidance=1 --negative-prompt=b", "has no effect without guidance"),
        ("RUN --prompt=a --guidance-2=2", "is for a model with two experts"),
        ("RUN --prompt=a --dense-first-steps=1 --dense-last-steps=1", "none of the 2 steps"),
        ("RUN --prompt=a --dense-last-steps=1 precision=bf16", "has no effect"),
        ("RUN --prompt=a --dense-first-steps=1 precision.weight_only=true", "has no effect"),
        ("RUN --prompt=a --lora=gone.safetensors", "is missing"),
        ("RUN --prompt=a validation.stps=2", "did you mean validation.steps?"),
        ("gone --prompt=a", "is not a run, checkpoint or export"),
    ],
)
def test_mistakes_are_explained(run, words, message, capsys):
    assert main(["sample", "--out=a.mp4", *words.replace("RUN", str(run())).split()]) == 2
    assert message in capsys.readouterr().err


@pytest.fixture
def with_fid(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 56}
    Dinov2Model(Dinov2Config(**sizes)).save_pretrained("dinov2")
    data = [*SMALL, f"data.train={write_clips(tmp_path / 'clips', 5)}"]
    assert main(["statistics", *data, "--network=dinov2", "--out=real.npz"]) == 0
    fid = [
        "validation.fid_network=dinov2",
        "validation.fid_statistics=real.npz",
        "validation.videos=2",
    ]
    return [
        *data,
        *fid,
        "validation.every=2",
        "validation.clips=5",
        "checkpoint.best=val/fd_dinov2",
    ]


@pytest.mark.ci
def test_the_frechet_distance_chooses_the_best_checkpoint(with_fid):
    train("run", "checkpoint.keep=1", "optim.lr=0.05", base=with_fid)
    distances = series("run", "val/fd_dinov2")
    best = min([2, 4, 6], key=distances.get)
    assert listing("run/checkpoints") == [f"step-00000{n}" for n in sorted({best, 6})]
    assert len(set(distances.values())) == 4 and len(listing("run/videos/step-000006")) == 2
    assert evaluated("run")["fd_dinov2"] == pytest.approx(distances[6])


@CI
def test_scores_do_not_depend_on_the_number_of_ranks(with_fid):
    train("run", "strategy=fsdp", "trainer.devices=2", "trainer.max_steps=2", base=with_fid)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", "videodit"]
    subprocess.run(
        [*torchrun, "evaluate", "run", "--out=three.json", "--videos=videos"], check=True
    )
    three, one = json.loads(Path("three.json").read_text()), evaluated("run")
    assert three == pytest.approx(one, rel=1e-4) and len(listing("videos")) == one.pop("clips") == 5
    assert one == pytest.approx({key: series("run", f"val/{key}")[2] for key in one}, rel=1e-4)


def test_evaluate_gives_the_flicker_and_motion_of_prompts(tiny_wan):
    Path("prompts.txt").write_text("a cat")
    size = ["data.frames=5", "data.height=32", "data.width=32", "validation.steps=2"]
    expected = {"clips": 1} | movement(pixels(tiny_wan, *size))
    assert evaluated(tiny_wan, *size, "data.val=prompts.txt") == expected
    assert expected["flicker"] > 0 and expected["motion"] > 0
