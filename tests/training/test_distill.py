"""`videodit distill`."""

import json
import re
import signal
from pathlib import Path

import pytest

import videodit
from tests.support.runs import SHORT, SMALL, contents, listing, series, signal_at
from tests.support.videos import write_clips
from videodit import UserError
from videodit.cli.main import main
from videodit.core.signals import Stopped
from videodit.distill import Stages
from videodit.quant.calibration.effort import EFFORTS, Effort

TINY = ["validation.clips=2", "dmd2.validation.steps=3", "run.dir=run", "--seeds=2"]


@pytest.mark.ci
def test_the_stages_resume_are_skipped_once_finished_and_follow_a_longer_dmd2(capsys):
    command = ["distill", *SMALL, "validation.steps=4", *TINY]
    with pytest.raises(Stopped):
        main([*command, signal_at(4, "SIGTERM").replace("+", "+dmd2.")])
    assert listing("run") == ["dmd2", "finetune", "teacher"]
    earlier = contents("run/finetune")
    Path("run").rename("renamed")
    with pytest.raises(Stopped):
        main([*command, "run.dir=renamed", signal_at(5, "SIGTERM").replace("+", "+dmd2.")])
    Path("renamed").rename("run")
    assert main(command) == 0
    assert re.findall(r"resuming from step (\d)", capsys.readouterr().out) == ["4", "5"]
    assert contents("run/finetune") == earlier

    report = json.loads(Path("run/report/report.json").read_text())
    assert [report[key]["steps"] for key in ("dense", "ptq", "qat")] == [4, 3, 3]
    assert report["dense"]["model"] == "teacher/export, step 6"
    assert videodit.load("run/packed").saved.record.packed_layers == 20
    made = {path: path.stat().st_mtime_ns for path in Path("run").glob("[pr]*/*")}
    assert main(command) == 0
    assert {path: path.stat().st_mtime_ns for path in made} == made

    assert main([*command, "finetune.trainer.max_steps=7"]) == 2
    assert "dmd2 has started from step 6 of finetune" in capsys.readouterr().err
    assert main([*command, "dmd2.trainer.max_steps=10"]) == 0
    assert videodit.load("run/packed").saved.record.step == 10
    assert json.loads(Path("run/report/report.json").read_text()) != report


@pytest.mark.ci
@pytest.mark.parametrize(
    ("recipe", "after"),
    [pytest.param("wan_1_3b", True, marks=pytest.mark.long), ("wan_1_3b_fp4", False)],
)
def test_the_wan_recipes_run_on_a_pretrained_pipeline(
    tiny_wan, tmp_path, recipe, after, monkeypatch
):
    monkeypatch.setitem(EFFORTS, "standard", Effort(16, 4096, 2, samples=6))
    clips = write_clips(tmp_path / "clips", 2)
    settings = [*SHORT, f"model.pretrained={tiny_wan}", f"data.train={clips}", "strategy=single"]
    assert main(["distill", f"--recipe={recipe}", *settings, "validation.steps=4", *TINY]) == 0
    assert list(series("run/dmd2")) == [5]
    assert "base-teacher" not in listing("run/dmd2")
    record = videodit.load("run/packed").saved.record
    assert record.post_training == bool(record.calibration) == after
    assert "packed" in json.loads(Path("run/report/report.json").read_text())["qat"]["model"]
    assert {"comfyui", "modelopt", "vllm-omni"} < set(listing("run"))
    assert "--dmd-denoising-steps=1000,757,522" in Path("run/modelopt/README.md").read_text()
    assert '"lcm"' in Path("run/comfyui/model-workflow.json").read_text()
    assert "Did distillation help?" in Path("run/report/report.html").read_text()


@pytest.mark.ci
def test_prompts_alone_are_enough_for_every_stage(shared):
    Path("prompts.txt").write_text("a cat\na dog\n")
    settings = [*shared, "data.train=prompts.txt", "data.global_batch_size=1", "data.batch_size=1"]
    settings += ["trainer.max_steps=2", "dmd2.method.student_every=2"]
    assert main(["distill", *settings, *TINY, "validation.clips=1", "--seeds=1"]) == 0
    assert all(loss > 0 for loss in series("run/finetune").values())
    assert videodit.load("run/packed").saved.record.step == 2
    assert json.loads(Path("run/report/report.json").read_text())["distilled"]


def test_prompts_switch_each_stage_to_samples_unless_the_user_has_chosen():
    Path("prompts.txt").write_text("a cat\n")
    given = ["data.train=prompts.txt", "strategy=single", "run.dir=run"]
    first, second = Stages.plan("wan_1_3b", given).configs.values()
    assert (first.method.teacher_weight, second.method.rollout) == (1, "simulate")
    chosen = Stages.plan("wan_1_3b", [*given, "dmd2.method.rollout=data"])
    assert chosen.configs["dmd2"].method.rollout == "data"
    with pytest.raises(UserError, match=r"teacher: .* no base model can be trained: add init_from"):
        Stages.plan("nano", given)


@pytest.mark.ci
def test_ltx2s_student_keeps_its_sound_when_it_is_distilled_from_prompts():
    Path("prompts.txt").write_text("a bell\n")
    stages = Stages.plan("nano", ["model=ltx2", "init_from=base", "data.train=prompts.txt"])
    for config in stages.configs.values():
        assert videodit.VideoDataModule(config).config.model.audio is True


@pytest.mark.ci
def test_a_signal_during_the_report_stops_it_at_once(monkeypatch):
    monkeypatch.setattr(
        "videodit.evaluation.report.compare", lambda *_: signal.raise_signal(signal.SIGUSR1)
    )
    with pytest.raises(Stopped):
        main(["distill", *SMALL, "trainer.max_steps=2", *TINY])
    assert listing("run") == ["dmd2", "finetune", "packed", "teacher"]


@pytest.mark.parametrize(
    ("model", "size", "precision"),
    [
        ("model.variant=t2v-1.3b", (77, 480, 832), "nvfp4_attn_qat"),
        ("model.pretrained=Wan-AI/Wan2.1-T2V-14B-Diffusers", (81, 720, 1280), "nvfp4_qat"),
        ("model=ltx2 model.variant=19b", (81, 480, 832), "nvfp4_qat"),
    ],
)
def test_a_real_model_gets_a_recipe_that_fits_it(model, size, precision):
    stages = Stages.plan(None, [*model.split(), "data=synthetic"]).configs
    assert list(stages) == ["finetune", "dmd2"]
    for config in stages.values():
        assert (config.data.frames, config.data.height, config.data.width) == size
        assert config.optim.lr <= 2e-6 and config.precision.label == precision


def test_fastvideos_recipe_has_its_settings():
    first, second = Stages.plan("wan_1_3b", ["trainer.devices=4"]).configs.values()
    assert (first.mesh_shape.ulysses, first.global_batch_size, first.optim.lr) == (4, 1, 1e-6)
    assert (second.mesh_shape.data, second.global_batch_size, second.optim.lr) == (4, 4, 2e-6)
    assert second.init_from.endswith("finetune/export")
    assert [second.role(name).init_from for name in ("teacher", "critic")] == [None, None]
    labels = [second.role(name).precision.label for name in second.method.roles()]
    assert labels == ["attn_qat", "dense", "dense"]
    assert second.validation.schedule(1) == [1, 0.757, 0.522, 0]


def test_overrides_reach_their_stages_and_the_folder_goes_by_what_trains():
    given = [
        "init_from=base",
        "adapter.merge=it's.safetensors",
        "dmd2.optim.lr=0.5",
        "optim.lr=0.1",
    ]
    stages = Stages.plan("nano", given)
    first, second = stages.configs.values()
    assert (first.optim.lr, second.optim.lr) == (0.1, 0.5)
    teacher = second.role("teacher")
    assert (teacher.init_from, teacher.adapter.merge) == (first.init_from, first.adapter.merge)
    assert second.adapter.merge == ()
    assert Stages.plan("nano", [*given, "log.every=3"]).dir == stages.dir
    assert Stages.plan("nano", given[:-1]).dir != stages.dir


@pytest.mark.parametrize(
    ("recipe", "override", "message"),
    [
        ("wan", "seed=1", "use nano, pretrained, wan_1_3b"),
        ("wan_1_3b", "teacher.seed=1", "no teacher is trained"),
        ("nano", "dmd2.method.guidanse=2", "dmd2: .* did you mean method.guidance"),
        ("nano", "finetune.callbacks.export=null", "reads its export"),
        ("nano", "model.variant=t2v-14b", "would ruin a pretrained model"),
        ("mine.yaml", "seed=1", "should hold lists"),
    ],
)
def test_mistakes_are_found_before_any_stage_starts(recipe, override, message):
    Path("mine.yaml").write_text("dmd2: {seed: 1}")
    with pytest.raises(UserError, match=message):
        Stages.plan(recipe, [override])
