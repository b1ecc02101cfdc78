"""The commands under CUDA's rules, on pipelines in the real layout: see `device.py`."""

from pathlib import Path

import pytest
from transformers import Dinov2Config, Dinov2Model

from tests.support import ltx2
from tests.support.runs import QAT, SHORT, SMALL, listing, series, train
from tests.support.videos import write_clips, write_image

pytestmark = pytest.mark.ci

SIZE = "data.frames=5 data.height=32 data.width=32"
ON_GPU = "trainer.accelerator=cuda trainer.max_steps=2 validation.every=2 run.dir=run"
ON_GPU += " validation.timesteps=[500] precision.compute_dtype=auto data.num_workers=0"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return train(tmp_path_factory.mktemp("dense"), "optim.lr=0.02", "validation.steps=4").dir


@pytest.fixture(scope="module")
def qat(tmp_path_factory):
    return train(tmp_path_factory.mktemp("qat"), *QAT, "optim.lr=0.02", "validation.steps=4").dir


def test_encoded_clips_train_and_are_scored_against_saved_statistics(cuda, tiny_wan):
    write_clips(Path("clips"), 3)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 56}
    Dinov2Model(Dinov2Config(**sizes, image_size=224)).save_pretrained("dino")
    model = [f"model.pretrained={tiny_wan}"]
    cuda("statistics data.train=clips --network dino --out real.npz", SIZE)
    cuda("encode data.train=clips --out encoded", SIZE, model)
    scored = "data.train=encoded validation.fid_network=dino validation.fid_statistics=real.npz"
    cuda("train", SHORT, ON_GPU, model, scored)
    assert series("run", "val/fd_dinov2")
    cuda("evaluate run")


@pytest.mark.parametrize(
    ("task", "pictures"),
    [("t2v", ""), ("flf2v", "--image a.png --image a.png"), ("vace", "--reference a.png")],
)
def test_a_pretrained_wan_trains_on_clips_and_samples(cuda, tiny, task, pictures):
    write_clips(Path("clips"), 3)
    write_image(Path("a.png"))
    data = "data.train=clips data.keep_encoded=0 validation.tiled_decoding=true"
    cuda("train", SHORT, ON_GPU, data, [f"task={task}", f"model.pretrained={tiny(task)}"])
    cuda("sample run --prompt x --out a.mp4", pictures)
    assert Path("a.mp4").stat().st_size


def test_a_one_card_recipe_streams_its_text_encoder_and_keeps_its_samples_on_the_host(
    cuda, tiny_ltx2
):
    write_clips(Path("clips"), 1, frames=17 * 6)
    model = [f"model.pretrained={tiny_ltx2('2.0')}", "data.train=clips", "data.trigger=ohwx"]
    cuda("train experiment=lora_ltx2", ltx2.SHORT, ON_GPU, model, "validation.loss_clips=1")
    assert listing("run/adapters") == ["step-000002"]


def test_a_pretrained_ltx2_trains_and_samples(cuda, tiny_ltx2):
    model = ["model=ltx2", f"model.pretrained={tiny_ltx2('2.3')}", "validation.steps=1"]
    cuda("train", ltx2.SHORT, ON_GPU, model, "task.first_frame=0.5")
    cuda("sample run --prompt x --out a.mp4")
    assert Path("a.mp4").stat().st_size


@pytest.mark.parametrize("capability", [(8, 6), (10, 0)], ids=["ampere", "blackwell"])
def test_sampling_a_packed_model_waits_no_more_for_more_steps(cuda, qat, capability):
    cuda(["export", qat], "packed --format nvfp4 --calibration-passes 2", capability=capability)
    waits = []
    for steps in (2, 6):
        sample = f"sample packed --prompt x --out {steps}.mp4 --steps {steps}"
        (rank,) = cuda(sample, capability=capability)
        assert bool(rank.in_all("flashinfer")) == (capability == (10, 0))
        waits.append(rank.in_all("wait"))
    assert waits[0] == waits[1]


def test_a_packed_nvfp4_model_runs_on_8_bit_units_when_asked(cuda, qat):
    cuda(["export", qat], "packed --format nvfp4 --calibration-passes 2")
    (rank,) = cuda("sample packed precision=int8 --prompt x --out a.mp4 --steps 3")
    assert rank.in_all("gemm")["_int_mm Char"] == 3 * 20 + 1  # and the kernel's own check


def test_a_lora_is_sampled_over_an_offloaded_model(cuda, dense):
    lora = train("lora", "adapter=lora", f"init_from={dense}").dir / "export/adapter.safetensors"
    cuda(["sample", dense, "--lora", lora], "--prompt x --out a.mp4 --solver unipc --offload")
    assert Path("a.mp4").stat().st_size


@pytest.mark.parametrize(
    "options", ["--size 190KB --seeds 1", "--to fp8 --offload --seeds 0", "--to int8 --seeds 0"]
)
def test_quantize_writes_a_model_that_samples(cuda, dense, options):
    cuda(["quantize", dense], "packed --effort quick --samples 4", options)
    cuda("sample packed --prompt x --out a.mp4")
    assert Path("a.mp4").stat().st_size


def test_qat_goes_on_from_a_calibrated_model_with_prompts_alone(cuda, dense):
    cuda(["quantize", dense], "packed --samples 2 --seeds 0")
    Path("prompts.txt").write_text("a cat\na dog\n")
    start = ["init_from=packed", f"roles.teacher.init_from={dense}", "method.teacher_weight=1"]
    cuda("train", SMALL, QAT, ON_GPU, start, "data.train=prompts.txt")
    assert list(series("run")) == [1, 2]


def test_compare_and_sensitivity_run(cuda, dense, qat):
    cuda(["compare", dense, qat], "--out report --seeds 1")
    assert "report.html" in listing("report")
    cuda(["sensitivity", qat], "--samples 1")


def test_distill_goes_through_its_stages(cuda):
    cuda("distill", SMALL, "trainer.accelerator=cuda validation.clips=1 run.dir=run --seeds=1")
    assert listing("run") == ["dmd2", "finetune", "packed", "report", "teacher"]
