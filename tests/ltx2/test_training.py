import re
import shlex
import subprocess
import wave
from pathlib import Path
from weakref import ref

import pytest
import torch
from diffusers import LTX2VideoTransformer3DModel
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

import videodit
from tests.support.conditions import picture
from tests.support.ltx2 import NANO, SHORT, lightricks_name, stock_ltx2
from tests.support.models import FP32, denoiser, first_clips
from tests.support.runs import QAT, ROOT, exported_weights, series, train
from tests.support.sounds import pitch_of, sound_track, tone, write_mixed, write_sounding
from videodit import UserError
from videodit.cli.main import main
from videodit.core.batch import Batch, Sound
from videodit.core.seeding import Slot
from videodit.models.ltx2.nano import MelCodec, SharedText
from videodit.parallel.mesh import Mesh
from videodit.training.callbacks.logging import Metrics
from videodit.training.datamodule import VideoDataModule

WEIGHTS = "export/transformer/diffusion_pytorch_model.safetensors"


@pytest.fixture
def mixed(tmp_path):
    return [*NANO, *SHORT, f"data.train={write_mixed(tmp_path / 'clips')}"]


@pytest.fixture
def real(mixed, tiny_ltx2):
    """A model whose output layers are not zero."""
    return ["model=ltx2", f"model.pretrained={tiny_ltx2('2.0')}", *mixed[len(NANO) :]]


def batch_of(count, *overrides):
    clips = [encoded for _, encoded in first_clips(count, *overrides)]
    return Batch.collate([Slot(0, 1, number) for number in range(count)], clips)


def test_a_mixed_dataset_trains_both_branches_and_sounding_clips_get_a_track(mixed, capsys):
    train("run", *QAT, "validation.every=4", "data.batch_size=3", base=mixed)
    banner = capsys.readouterr().out
    for words in ("video and audio train together", "24 quantized layers", "2 with sound"):
        assert words in banner
    tracks = [sound_track(file) for file in sorted(Path("run/videos/step-000004").iterdir())]
    assert [track is not None for track in tracks] == [True, False, True]
    model = LTX2VideoTransformer3DModel.from_pretrained("run/export/transformer")
    assert model.proj_out.weight.any() and model.audio_proj_out.weight.any()


def test_silent_data_isolates_freezes_and_spares_the_audio_branch(real, tiny_ltx2, capsys):
    silent = [*QAT, "precision.layers=all", f"data.train={write_mixed(Path('silent'), [None])}"]
    train("run", *silent, "optim.weight_decay=0.1", "validation.every=4", base=real)
    banner = " ".join(capsys.readouterr().out.split())
    for words in ("does not run", "20 quantized layers", "36 more of the set are not"):
        assert words in banner
    assert sound_track("run/videos/step-000004/00-clip0.mp4") is None
    before, after = stock_ltx2(tiny_ltx2("2.0")).transformer, load_file(f"run/{WEIGHTS}")
    unmoved = {name for name, p in before.named_parameters() if torch.equal(p, after[name])}
    video, audio = torch.randn(1, 1, 16), torch.randn(1, 1, 32)
    sizes = {"num_frames": 1, "height": 1, "width": 1, "audio_num_frames": 1}
    found = before(video, audio, audio, audio, torch.ones(1), isolate_modalities=True, **sizes)
    found.sample.sum().backward()
    assert unmoved == {name for name, p in before.named_parameters() if p.grad is None}

    assert main(["export", "run", "again"]) == 0
    with pytest.raises(UserError, match=r"no sample of data\.train has sound"):
        train("other", *silent, "model.audio=true", base=real)


def test_a_lora_on_silent_data_holds_no_audio_layer_and_exports_them_all(real, tiny_ltx2):
    silent = ["adapter=lora", f"data.train={write_mixed(Path('silent'), [None])}"]
    train("run", *silent, base=real)
    held = [name for name, _ in videodit.load("run").denoiser.named_parameters()]
    assert not [name for name in held if re.search(r"blocks.*audio\w*\.(to_|net)", name)]
    assert main(["export", "run", "whole", "--format", "diffusers", "--dtype", "fp32"]) == 0
    before = stock_ltx2(tiny_ltx2("2.0")).transformer.state_dict()
    after = LTX2VideoTransformer3DModel.from_pretrained("whole/transformer").state_dict()
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert moved and not [name for name in moved if "audio" in name]


def test_a_silent_sample_teaches_what_it_would_without_the_audio_branch(real):
    gradients = []
    for audio in ("true", "false"):
        overrides = [*real, f"model.audio={audio}", "trainer.activation_checkpointing=full"]
        config, model = videodit.compose(overrides), denoiser(*overrides)
        clip = first_clips(2, *real, f"model.audio={audio}")[1][1]
        batch = Batch.collate([Slot(0, 1, 0)], [clip])
        config.method.loss("student", {"student": model}, config.task, batch).backward()
        gradients.append({n: p.grad for n, p in model.named_parameters() if p.requires_grad})
    joint, alone = gradients
    torch.testing.assert_close({name: joint[name] for name in alone}, alone)
    assert not any(joint[name].any() for name in joint.keys() - alone.keys())


def test_a_file_in_an_audio_column_replaces_the_sound_track(mixed):
    with wave.open("clips/voice.wav", "wb") as file:
        file.setparams((1, 2, 44_100, 0, "NONE", ""))
        file.writeframes((tone(700) * 2**15).astype("<i2").tobytes())
    rows = "video,prompt,input_audio\nclip0.mp4,a,voice.wav\nclip1.mp4,b,voice.wav\nclip2.mp4,c,\n"
    Path("clips/metadata.csv").write_text(rows)
    pitches = [pitch_of(*clip.sound) for clip, _ in first_clips(3, *mixed)]
    assert pitches == pytest.approx([700, 700, 900], abs=1)
    assert main(["inspect", *mixed, "--out", "page.html"]) == 0
    assert Path("page.html").read_text().count(" controls>") == 3


def test_animations_empty_tracks_and_older_shards_without_sound_are_silent(mixed):
    write_sounding(Path("silent/empty.mp4"), tone(440, level=0))
    frames = [Image.fromarray(picture(n)) for n in range(12)]
    frames[0].save("silent/moving.gif", append_images=frames[1:], duration=100)
    Path("silent/moving.txt").write_text("a caption")
    shards = ROOT / "tests" / "fixtures" / "format-1" / "shards"
    config = videodit.compose([*mixed, f"data.train=silent,{shards}", "data.fps=24"])
    data = VideoDataModule(config, FP32, Mesh())
    assert [len(source) for source in data.sources] == [2, 3]
    assert data.config.model.audio is False


def test_the_text_encoder_is_freed_once_a_small_dataset_is_encoded(mixed, monkeypatch):
    loaded, encode = [], SharedText.encode
    monkeypatch.setattr(SharedText, "encode", lambda s, c: loaded.append(ref(s)) or encode(s, c))
    monkeypatch.setattr(Metrics, "log_if_due", lambda *_: loaded.append(loaded[0]() is None))
    train("run", "data.caption_dropout=0.5", "model.audio=false", base=mixed)
    assert loaded[4:] == [True] * 4  # after three captions and the empty one


def test_the_loss_is_the_videos_mean_plus_the_audios(real):
    batch, task = batch_of(2, *real), videodit.compose(real).task
    problem = task.add_noise(batch, batch.noise(), torch.tensor([0.2, 0.7]))
    wrong = {"video": problem.target["video"] + 1, "audio": problem.target["audio"] + 2}
    assert problem.squared_error(wrong).tolist() == pytest.approx([5, 1])


@torch.no_grad()
def test_a_given_first_frame_is_the_problem_of_i2v(real):
    t2v, i2v = (videodit.compose([*real, t]).task for t in ("task.first_frame=0.5", "task=i2v"))
    whole, rest, model = batch_of(3, *real), batch_of(3, *real, "task=i2v"), denoiser(*real)
    noise, sigma = whole.noise(), torch.tensor([0.3, 0.6, 0.9])
    plain = t2v.add_noise(whole, noise, sigma)
    problems = [
        t2v.varied(plain, whole),
        i2v.add_noise(rest, noise | {"video": noise["video"][:, :, 1:]}, sigma),
        plain,
    ]
    given = problems[0].conditions["given"][:, 0]
    assert 0 < given.sum() < 3
    mixed, always, never = (
        p.squared_error(model("transformer", p.latents, sigma, p.conditions)) for p in problems
    )
    torch.testing.assert_close(mixed, always.where(given, never))


@torch.no_grad()
def test_a_source_picture_shares_the_positions_of_its_target(real):
    model, batch = denoiser(*real, "model.audio=false"), batch_of(1, *real, "model.audio=false")
    seen = []
    model.transformer.rope.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    still = torch.randn(1, 16, 1, 2, 2)
    conditions = batch.conditions | {"prefix": still, "parallel": torch.ones(1)}
    model("transformer", {"video": still}, torch.ones(1), conditions)
    assert torch.equal(*seen[0].chunk(2, dim=2))
    assert seen[0][0, 0].max() == 1 / 16


@pytest.mark.parametrize("audio", ["true", "false"])
def test_the_flops_are_those_that_torch_counts(real, audio):
    overrides = [*real, f"model.audio={audio}", "data.height=64"]
    model, batch = denoiser(*overrides), batch_of(1, *overrides)
    math = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with FlopCounterMode(display=False) as counter, math:
        model("transformer", batch.latents, torch.ones(1), batch.conditions)
    counted = [
        sum(operations.values())
        for name, operations in counter.get_flop_counts().items()
        if name.split(".")[-3:-2] == ["transformer_blocks"]
        and (audio == "true" or "audio" not in name)
    ]
    assert model.family.forward_flops(batch.shape) == sum(counted)


@pytest.mark.ci
def test_encoded_tars_train_as_the_clips_do_with_sound_or_without(real):
    assert main(["encode", *real]) == 0
    for audio in ("auto", "false"):
        settings = [f"model.audio={audio}", "data.caption_dropout=0.5", "validation.every=4"]
        train(f"raw-{audio}", *settings, base=real)
        train(f"stored-{audio}", *settings, "data.train=encoded", base=real)
        for key in ("train/loss", "val/loss"):
            assert series(f"stored-{audio}", key) == series(f"raw-{audio}", key)
    assert series("raw-auto") != series("raw-false")
    assert sound_track("stored-auto/videos/step-000004/00-clip0.mp4") is not None


def test_a_resumed_run_equals_an_unbroken_one(mixed):
    settings = [*QAT, "optim.schedule=constant", "task.first_frame=0.5"]
    train("whole", *settings, base=mixed)
    train("broken", *settings, "trainer.max_steps=2", base=mixed)
    train("broken", *settings, base=mixed)
    assert torch.equal(exported_weights("broken/export"), exported_weights("whole/export"))
    with pytest.raises(UserError, match=r"model\.audio: was True, is now False"):
        train("broken", *settings, "model.audio=false", "trainer.max_steps=6", base=mixed)


@pytest.mark.ci
@pytest.mark.parametrize("data", [["data=synthetic", "data.train=null"], ["data.train=null"]])
@pytest.mark.parametrize("task", ["t2v", "i2v", "pairs"])
def test_each_task_runs_on_synthetic_data_and_on_the_demo(mixed, task, data):
    batches = ["data.batch_size=2", "data.caption_dropout=0.5", f"model.audio={task == 'i2v'}"]
    result = train("run", *QAT, f"task={task}", *data, *batches, "validation.every=4", base=mixed)
    losses = series("run", "val/loss")
    assert result.step == 4 and losses[4] != losses[0]


@pytest.mark.ci
def test_an_adapter_loads_in_stock_diffusers_and_in_lightricks_and_kohyas_keys(real, tiny_ltx2):
    train("run", "adapter=lora", "adapter.rank=4", "adapter.alpha=8", "optim.lr=0.01", base=real)
    stock, merged = stock_ltx2(tiny_ltx2("2.0")), load_file(f"run/{WEIGHTS}")
    stock.load_lora_weights("run/export", weight_name="adapter.safetensors")
    stock.fuse_lora()
    stock.unload_lora_weights()
    torch.testing.assert_close(dict(stock.transformer.state_dict()), merged)

    factors = load_file("run/export/adapter.safetensors")
    assert len(factors) == 2 * 2 * 28

    def kohya(name):
        layer, _, factor = name.partition(".lora_")
        factor = factor.replace("A", "down").replace("B", "up")
        return f"lora_unet_model_{layer.replace('.', '_')}.lora_{factor}"

    for rename in (kohya, lambda name: lightricks_name("transformer", name)[len("model.") :]):
        theirs = {rename(name.removeprefix("transformer.")): t for name, t in factors.items()}
        save_file(theirs, "theirs.safetensors")
        model = denoiser(*real, "adapter.merge=theirs.safetensors").transformer
        torch.testing.assert_close(dict(model.state_dict()), merged)


@pytest.mark.parametrize("pitch", [220, 440, 1500])
def test_nanos_sound_codec_keeps_pitch_and_loudness(pitch):
    codec, samples = MelCodec(torch.device("cpu")), torch.tensor(tone(pitch, 0.6, 16_000))
    found = codec.decode(codec.encode(Sound(samples.expand(2, -1), 16_000)))
    assert pitch_of(*found) == pytest.approx(pitch, rel=0.03, abs=15)
    assert 0.4 < found.samples.std() / samples.std() < 1.5


@pytest.mark.ci
def test_one_command_submits_both_arms_of_fastvideos_overfit():
    command = [ROOT / "slurm" / "ltx2_overfit.sh", "--dry-run"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert lines.count("#SBATCH --gres=gpu:4") == 2
    dense, qat = (
        videodit.compose(shlex.split(line)[2:]) for line in lines if line.startswith("set -- ")
    )
    assert (dense.precision.label, qat.precision.layers) == ("dense", "all")
    assert dense.run.dir != qat.run.dir
    for config in (dense, qat):
        assert config.model.pretrained.endswith("ltx-2-19b-distilled.safetensors")
        assert (config.mesh_shape.shard, config.global_batch_size, config.seed) == (4, 4, 42)
        assert {config.optim.lr_at(step, 300, 4) for step in range(1, 301)} == {5e-5}
        assert (len(config.validation.sigmas), config.validation.is_guided) == (8, False)
        assert not (config.model.audio or config.task.first_frame or config.data.caption_dropout)
