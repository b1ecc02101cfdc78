"""Damaged files give the right result or a message that names them, and never a wrong result."""

import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

import videodit
from tests.support.damage import overwrite, respell, tree
from tests.support.runs import QAT, SMALL, callback, exported_weights, series, train
from tests.support.sources import captions
from tests.support.videos import write_clips
from videodit.cli.main import main
from videodit.core.errors import UserError
from videodit.data.generated import demo_video
from videodit.files.cache import cache_dir


class Counts(Callback):
    def state_dict(self):
        return {"count": 1}


NEWEST = Path("run/checkpoints/step-000006")
SETTINGS = [*SMALL, *QAT, "ema.decay=0.5", callback(Counts)]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    clips = write_clips(folder / "clips", 4)
    assert main(["pack", str(clips), str(folder / "shards"), "--shard-mib", "0.0001"]) == 0
    data = f"data.train={folder / 'shards'}"
    assert main(["encode", *SMALL, data, "--out", str(folder / "encoded")]) == 0
    train(folder / "run", base=SETTINGS)
    for out, form in [("packed", "nvfp4"), ("comfyui/a.safetensors", "comfyui")]:
        assert main(["export", str(folder / "run"), str(folder / out), "--format", form]) == 0
    return folder


def damage_at_random(folder, chance):
    """Flip, zero or cut some bytes of one file, often near its start, and return the file."""
    file = chance.choice([Path(folder, name) for name, data in tree(folder).items() if data])
    raw = bytearray(file.read_bytes())
    at = chance.randrange(min(len(raw), chance.choice([2000, len(raw), len(raw)])))
    span = slice(at, at + chance.choice([1, 100, 10000]))
    match chance.choice(["flip", "flip", "zero", "cut", "truncate"]):
        case "flip":
            raw[at] ^= 1 << chance.randrange(8)
        case "zero":
            raw[span] = bytes(len(raw[span]))
        case "cut":
            del raw[span]
        case "truncate":
            del raw[at:]
    file.write_bytes(raw)
    return file


def resumed(folder):
    shutil.rmtree(folder / "export", ignore_errors=True)
    train(folder, base=SETTINGS)
    return series(folder), exported_weights(folder / "export").tolist()


def read_encoded(folder):
    config = videodit.compose([*SMALL, f"data.train={folder}"])
    data = videodit.VideoDataModule(config)
    clips = [sample.read(config.data.views.fixed) for sample in data.sources[0].samples()]
    tensors = [[t.tolist() for t in (c.latents | c.conditions).values()] for c in clips]
    return [(c.name, c.caption, c.shape) for c in clips], tensors, data.fingerprint


def sampled(folder):
    source = next(folder.glob("a.safetensors"), folder)
    return videodit.load(source).sample("a clip").pixels.tolist()


CASES = {
    "checkpoint": ("run", "checkpoints/step-000006", resumed, 8),
    "encoded": ("encoded", "", read_encoded, 30),
    "dense": ("run/export", "", sampled, 15),
    "packed": ("packed", "", sampled, 10),
    "comfyui": ("comfyui", "", sampled, 10),
}


@pytest.mark.parametrize("times", [1, pytest.param(20, marks=pytest.mark.long)])
@pytest.mark.parametrize("case", CASES)
def test_random_damage_gives_the_right_result_or_names_the_file(made, case, times, capsys):
    source, part, use, count = CASES[case]
    expected, noticed = use(shutil.copytree(made / source, Path("whole"))), 0
    for seed in range(count * times):
        copy = shutil.copytree(made / source, Path(f"copy-{seed}"))
        file = damage_at_random(copy / part, random.Random(f"{case} {seed}"))
        try:
            result, said = use(copy), capsys.readouterr().out
        except UserError as error:
            assert str(file) in str(error), seed
            noticed += 1
        else:
            is_skipped = result != expected and f"skipping {file.name}" in said
            assert result == expected or is_skipped, (seed, file)
            noticed += file.name in said
        shutil.rmtree(copy)
    assert noticed >= count * times // 4


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("student/transformer.safetensors", overwrite),
        ("student/optimizer.safetensors", lambda file: overwrite(file, 0.9, b"\xff" * 4096)),
        ("student/transformer.ema.safetensors", lambda file: respell(file, b"shape", b"shapf")),
        ("callbacks.safetensors", lambda file: overwrite(file, 0.99, b"9")),
        ("callbacks.safetensors", Path.unlink),
        ("parts.txt", lambda file: file.write_bytes(b"\xff\xfe")),
        ("parts.txt", lambda file: respell(file, b"student/optimizer\n", b"")),
        ("checkpoint.json", lambda file: respell(file, b'"dense_steps"', b'"dense_stepz"')),
        ("checkpoint.json", lambda file: respell(file, b'"step": 6', b'"step": 4')),
        (
            "student/optimizer.safetensors",
            lambda file: shutil.copy(str(file).replace("000006", "000004"), file),
        ),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_taken(made, name, damage, capsys):
    shutil.copytree(made / "run", "run")
    damage(NEWEST / name)
    assert resumed(Path("run"))[0] == series(made / "run")
    said = capsys.readouterr().out
    assert f"damaged, and is passed over: see {NEWEST.absolute() / name}" in said
    assert "resuming from step 4" in said
    assert torch.equal(exported_weights("run/export"), exported_weights(made / "run/export"))


def test_a_finished_run_trains_on_from_the_one_before_but_a_named_checkpoint_is_refused(made):
    shutil.copytree(made / "run", "run")
    overwrite(NEWEST / "student/transformer.ema.safetensors")
    for folder in ("run", "other"):
        with pytest.raises(UserError, match=r"student/transformer\.ema\.safetensors"):
            train(folder, f"resume={NEWEST}", "trainer.max_steps=8", base=SETTINGS)
    assert main(["export", "run", "out"]) == 2
    assert train("run", "trainer.max_steps=8", base=SETTINGS).step == 8


@pytest.mark.parametrize(
    "name", ["videodit.json", "transformer/diffusion_pytorch_model.safetensors"]
)
def test_a_finished_run_makes_its_damaged_export_again(made, name, capsys):
    shutil.copytree(made / "run", "run")
    overwrite(Path("run/export", name))
    train("run", base=SETTINGS)
    assert f"{name} is damaged, so the export is made again" in capsys.readouterr().out
    assert sampled(Path("run/export")) == sampled(made / "run/export")


@pytest.mark.parametrize("part", ["transformer", "vae", "text_encoder", "tokenizer"])
def test_an_export_that_serves_as_a_pretrained_model_is_checked_in_every_part(run, part, capsys):
    shutil.copytree(run() / "export", "model")
    overwrite(file := max(Path("model", part).iterdir(), key=lambda path: path.stat().st_size))
    assert main(["train", *SMALL[:-4], "model.pretrained=model", "run.dir=run"]) == 2
    assert str(file) in capsys.readouterr().err


@pytest.mark.parametrize("folder", ["shards", "encoded"])
@pytest.mark.parametrize(("number", "suffix"), [(0, "*"), (1, ""), (3, ""), (3, "*")])
def test_a_folder_that_lacks_a_tar_is_refused(made, folder, number, suffix):
    shutil.copytree(made / folder, "data")
    for file in Path("data").glob(f"shard-00000{number}.tar{suffix}"):
        file.unlink()
    with pytest.raises(UserError, match=f"shard-00000{number}.tar is missing"):
        captions("data")
    assert len(captions("data/*.tar")) == 3


def test_zeroed_latents_stop_the_run_and_encoding_again_repairs_them(made, capsys):
    shutil.copytree(made / "encoded", "encoded")
    overwrite("encoded/shard-000002.tar", at=0.1, data=b"\1" * 8)
    overwrite(next(Path("encoded").glob("prompt-*")), at=0.9, data=b"\1" * 8)
    overwrite("encoded/shard-000001.tar.index.json")
    Path("encoded/shard-000009.tar.bak").write_text("mine")
    with pytest.raises(UserError, match=r"shard-000002\.tar is .*videodit encode"):
        train("run", "data.train=encoded")
    assert main(["encode", *SMALL, f"data.train={made / 'shards'}", "--out", "encoded"]) == 0
    assert "Encoded 1 clip and" in capsys.readouterr().out
    assert tree("encoded") == tree(made / "encoded") | {"shard-000009.tar.bak": b"mine"}


@pytest.mark.parametrize("damage", [Path.unlink, overwrite, lambda file: file.write_text("")])
def test_a_damaged_cache_is_rebuilt(made, damage, monkeypatch):
    monkeypatch.setenv("VIDEODIT_CACHE", "cache")
    shape = videodit.compose(SMALL).data.shape

    def read():
        config = videodit.compose([*SMALL, f"data.train={made / 'clips'},{demo_video(shape)}"])
        sources = videodit.VideoDataModule(config).sources
        clips = [s.read(config.data.views.fixed) for source in sources for s in source.samples()]
        return [(clip.caption, clip.pixels.tolist()) for clip in clips]

    expected = read()
    for name in tree(cache_dir("")):
        damage(cache_dir("") / name)
    assert read() == expected


def test_a_caption_that_is_edited_with_its_size_and_date_kept_is_packed_again():
    file = write_clips(Path("clips"), 1) / "clip0.txt"
    (caption,) = captions("clips").values()
    overwrite(file, at=0, data=b"X")
    assert list(captions("clips").values()) == ["X" + caption[1:]]


def test_a_tar_that_is_replaced_under_a_run_is_an_error_and_no_skip(made):
    shutil.copytree(made / "encoded", "encoded")
    config = videodit.compose([*SMALL, "data.train=encoded"])
    sample = next(videodit.VideoDataModule(config).sources[0].samples())
    os.replace("encoded/shard-000001.tar", "encoded/shard-000000.tar")  # noqa: PTH105
    with pytest.raises(UserError, match=r"shard-000000\.tar has changed during the run"):
        sample.read(config.data.views.fixed)
