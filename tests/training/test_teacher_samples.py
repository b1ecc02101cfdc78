"""Teacher QAT from prompts alone, on the teacher's own samples."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer

import videodit
from tests.support import ltx2
from tests.support.layouts import LAYOUTS, layouts
from tests.support.runs import QAT, SHORT, callback, exported_weights, series, train
from tests.support.videos import write_clips, write_image
from videodit import UserError
from videodit.cli.main import main
from videodit.core.signals import Stopped
from videodit.inference.generation import Generator
from videodit.sampling import sample

TAUGHT = ["method.teacher_weight=1", "data.train=prompts.txt", "trainer.max_steps=4"]
TAUGHT += ["validation.every=0", "validation.guidance=2", "data.global_batch_size=2"]


@pytest.fixture(autouse=True)
def prompts(scratch_directory):
    Path("prompts.txt").write_text("# animals\na cat\n\na dog\n#sunset, a fox\n")


@pytest.fixture(autouse=True)
def forget():
    """Empties the cache of samples, which it does before each test too."""

    def empty():
        shutil.rmtree(Path(os.environ["VIDEODIT_CACHE"], "teacher-samples"), ignore_errors=True)

    empty()
    return empty


@pytest.fixture
def sampled(monkeypatch):
    """The captions that have been sampled."""
    captions, latents = [], Generator.latents

    def counting(self, denoiser, clip, *arguments):
        captions.append(clip.caption)
        return latents(self, denoiser, clip, *arguments)

    monkeypatch.setattr(Generator, "latents", counting)
    return captions


class Keep(Callback):
    """Saves the first step's batches."""

    def on_train_batch_start(self, trainer, module, batches, index):
        if index == 0:
            torch.save(batches, "batches")


def first_batches():
    return torch.load("batches", weights_only=False)


def test_a_prompts_latents_are_the_dense_teachers_guided_sample(shared, monkeypatch):
    starts = []

    def watched(denoiser, noise, conditions, *arguments, **options):
        starts.append((noise, conditions))
        return sample(denoiser, noise, conditions, *arguments, **options)

    monkeypatch.setattr("videodit.inference.generation.sample", watched)
    settings = ["validation.steps=1", "data.caption_dropout=1", "trainer.max_steps=1"]
    train("run", *TAUGHT, *QAT, *settings, callback(Keep), base=shared)
    teacher = videodit.load(shared[-1].partition("=")[2] + "/checkpoints/step-000006", ema=False)
    for batch, (noise, conditions) in zip(first_batches(), starts, strict=True):
        assert not conditions["text"].equal(batch.conditions["text"])  # which is the empty one
        with torch.no_grad():
            positive, negative = (
                teacher.denoiser("transformer", noise, torch.ones(1), each)["video"]
                for each in (conditions, batch.conditions)
            )
        expected = noise["video"] - (2 * positive - negative)
        torch.testing.assert_close(batch.latents["video"], expected, atol=1e-4, rtol=1e-4)
    assert series("run")[1] > 0


def test_each_prompt_is_sampled_once_for_all_runs_that_would_sample_it_alike(shared, sampled):
    settings = [*shared, *TAUGHT, "trainer.max_steps=3", "callbacks.export=null"]
    train("first", base=settings)
    assert sorted(sampled) == ["#sunset, a fox", "a cat", "a dog"]
    train("other rate", "optim.lr=0.1", "data.keep_encoded=0", "data.num_workers=0", base=settings)
    assert len(sampled) == 3
    train("other guidance", "validation.guidance=3", "trainer.max_steps=1", base=settings)
    assert len(sampled) == 5


@pytest.mark.ci
def test_a_teacher_that_was_trained_anew_in_the_same_folder_samples_anew(sampled):
    for lr in (0.01, 0.02):
        shutil.rmtree("teacher", ignore_errors=True)
        train("teacher", f"optim.lr={lr}", "trainer.max_steps=2")
        train(f"run{lr}", *TAUGHT, "init_from=teacher", "trainer.max_steps=1")
    assert len(sampled) == 4


def test_it_stops_inside_a_sample_and_resumes_exactly_with_or_without_the_cache(
    shared, forget, monkeypatch
):
    settings = [*shared, *TAUGHT, *QAT]
    train("whole", base=settings)
    forget()
    calls, latents = [], Generator.latents

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGTERM)
        return latents(*arguments)

    monkeypatch.setattr(Generator, "latents", interrupted)
    with pytest.raises(Stopped):
        train("run", base=settings)
    assert Path("run/checkpoints/step-000001").is_dir()
    with pytest.raises(UserError, match=r"validation\.guidance: was 2\.0, is now 3\.0"):
        train("run", "validation.guidance=3", base=settings)
    next(Path(os.environ["VIDEODIT_CACHE"]).glob("teacher-samples/*/*")).unlink()
    train("run", base=settings)
    assert series("run") == series("whole")
    assert exported_weights("run/export").equal(exported_weights("whole/export"))
    assert main(["export", "run", "packed", "--format=nvfp4", "--calibration-passes=1"]) == 0


@pytest.mark.ci
def test_clips_beside_prompts_keep_their_own_latents(shared, sampled):
    clips = write_clips(Path("clips"), 1)
    first = [*shared, *TAUGHT, "trainer.max_steps=1", callback(Keep)]
    train("clips alone", f"data.train={clips}", base=first)
    own = first_batches()[0]
    train("run", f"data.train={clips},prompts.txt", "data.global_batch_size=4", base=first)
    (clip,) = [batch for batch in first_batches() if batch.names == own.names]
    assert clip.latents["video"].equal(own.latents["video"])
    assert len(sampled) == 3


def test_a_teacher_samples_with_the_expert_that_does_not_train_too(tiny):
    settings = [f"model.pretrained={tiny('t2v-a14b')}", "model.train_experts=low_noise"]
    used = set()
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, given: used.update(given[:1] if hasattr(module, "expert_at") else ())
    ):
        train("run", *TAUGHT, *QAT, *settings, "trainer.max_steps=1", base=SHORT)
    assert used == {"transformer", "transformer_2"}


@pytest.mark.parametrize("audio", ["auto", pytest.param("false", marks=pytest.mark.ci)])
def test_ltx2_learns_on_samples_with_sound(tiny_ltx2, audio):
    model = ["model=ltx2", f"model.pretrained={tiny_ltx2('2.3')}", f"model.audio={audio}"]
    settings = [*TAUGHT, *QAT, "trainer.max_steps=1", "callbacks.export=null", callback(Keep)]
    train("run", *model, *settings, base=ltx2.SHORT)
    batch = first_batches()[0]
    assert list(batch.latents) == (["video", "audio"] if audio == "auto" else ["video"])
    assert all(x.std() > 0 for x in batch.latents.values())
    assert audio == "false" or batch.conditions["sounding"].all()


@pytest.mark.ci
def test_a_task_that_needs_pictures_takes_them_from_a_table(tiny, sampled):
    settings = [*SHORT, *TAUGHT, f"model.pretrained={tiny('ti2v')}", "task=i2v"]
    settings += ["trainer.max_steps=1", "data.global_batch_size=1", "callbacks.export=null"]
    with pytest.raises(UserError, match="line 2: it has no source picture"):
        train("run", base=settings)
    Path("prompts.csv").write_text("source_image,prompt\ncat.png,a cat\n")
    for colour in (10, 200):
        write_image(Path("cat.png"), colour)
        train(f"run{colour}", "data.train=prompts.csv", base=settings)
    assert sampled == ["a cat", "a cat"]


@pytest.mark.ci
@pytest.mark.filterwarnings("ignore:.*(srun|max_epochs`)")
def test_a_users_own_trainer_has_the_same_losses(shared, forget):
    settings = [*shared, *TAUGHT, *QAT, "trainer.max_steps=1"]
    train("run", base=settings)
    forget()
    config = videodit.compose(settings)
    trainer = Trainer(logger=False, accelerator="cpu", enable_checkpointing=False)
    trainer.fit(videodit.VideoModule(config), videodit.VideoDataModule(config))
    assert trainer.callback_metrics["train/loss"].item() == series("run")[1]


@pytest.mark.parametrize("layout", layouts(ci="fsdp ulysses", long="ddp tensor zero3"))
def test_layouts_equal_one_process(shared, forget, layout):
    """Of three prompts in steps of two, one rank has to sample when the other has its own."""
    settings = [*shared, *TAUGHT, "roles.teacher.init_from=teacher"]
    train("teacher", "optim.lr=0.01", "validation.every=0", "trainer.max_steps=2", base=shared)
    train("one", base=settings)
    forget()
    train("run", *layout, base=settings)
    assert series("run", "data/keys") == series("one", "data/keys")
    assert series("run") == pytest.approx(series("one"), rel=1e-3)


@pytest.mark.ci
def test_two_sharded_experts_equal_one_process(tiny, forget):
    settings = [*SHORT, *TAUGHT, *QAT, f"model.pretrained={tiny('t2v-a14b')}"]
    settings += ["precision.compute_dtype=fp32", "trainer.max_steps=2", "callbacks.export=null"]
    train("one", base=settings)
    forget()
    train("run", *LAYOUTS["fsdp"], base=settings)
    assert series("run") == pytest.approx(series("one"), rel=2e-2)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("init_from=null", "an untrained teacher cannot sample them: add init_from"),
        ("method.teacher_weight=0.5", "it has no video.*method.teacher_weight=1"),
        ("data.flip=true", "cannot be cropped, flipped or cut"),
        ("data.train=comments.txt", "has no prompts"),
    ],
)
def test_mistakes_are_explained(shared, override, message):
    Path("comments.txt").write_text("# to do\n#\n")
    with pytest.raises(UserError, match=message):
        train("run", *TAUGHT, override, base=shared)


def test_a_table_with_some_videos_still_skips_its_prompts(shared):
    write_image(Path("cat.png"))
    rows = '[{"video_path": "cat.png", "caption": "a cat"}, {"caption": "a dog"}]'
    Path("validation.json").write_text(rows)
    config = videodit.compose([*shared, *TAUGHT, "data.train=validation.json"])
    data = videodit.VideoDataModule(config)
    assert (len(data.sources[0]), data.skipped, data.config.teacher_samples) == (1, 1, False)


def test_comments_are_no_prompts_for_distillation_either():
    files = ["data.train=prompts.txt", "data.val=prompts.txt"]
    data = videodit.VideoDataModule(videodit.compose(["method=dmd2", *files]))
    assert (len(data.sources[0]), len(data.val_sources[0])) == (3, 3)
