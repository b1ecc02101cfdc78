import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

import pytest
import torch
import webdataset
from safetensors.torch import load, load_file, save_file

from tests.support.runs import SHORT, SMALL, series, train
from tests.support.sources import captions
from tests.support.videos import flat, write_clips, write_image, write_video
from videodit import UserError
from videodit.cli.main import main
from videodit.data.shards.index import Member
from videodit.data.shards.tensors import dump_tensors, read_tensors
from videodit.extend import encode_target
from videodit.models.nano import CosineCodec
from videodit.models.wan import Wan
from videodit.tasks import TextToVideo


@pytest.fixture
def encode(capsys):
    """Gives how many clips and captions were encoded."""
    write_clips(Path("clips"), 5)

    def run(*overrides, base=SMALL, out="encoded"):
        assert main(["encode", *base, "data.train=clips", "--out", out, *overrides]) == 0
        run.printed = capsys.readouterr().out
        return tuple(
            map(int, re.search(r"ncoded (\d+) clips? and (\d+) cap", run.printed).groups())
        )

    return run


def tars(folder="encoded"):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.tar")}


def test_cached_and_on_the_fly_runs_have_the_same_losses_and_the_cache_needs_no_encoder(
    encode, tiny_wan, monkeypatch
):
    write_image(Path("more/still.png"), size=(64, 32)).with_suffix(".txt").write_text("long " * 200)
    write_clips(Path("more"), 3, "other")
    assert main(["pack", "clips", "shards", "--shard-mib", "0.01"]) == 0
    settings = [*SHORT, f"model.pretrained={tiny_wan}", "precision=nvfp4_qat", "data.weights=[1,2]"]
    settings += ["data.buckets.sizes=[[32,64]]", "data.global_batch_size=2", "log.sample_keys=true"]
    assert encode("data.train=shards,more", "--dtype=fp32", base=settings) == (9, 9)
    assert "1 of them cut at the token limit" in encode.printed
    train("direct", "data.train=shards,more", base=settings)

    (
        monkeypatch.setattr(Wan, "load_codec", None),
        monkeypatch.setattr(Wan, "load_text_encoder", None),
    )
    command = shlex.split(encode.printed.rpartition("videodit ")[2])
    assert main([*command, "run.dir=cached", "data.keep_encoded=0"]) == 0
    for key in ("train/loss", "data/keys"):
        assert series("cached", key) == series("direct", key)


@pytest.mark.parametrize("negative", ["", "dull, grey"])
def test_validation_takes_its_negative_prompt_from_the_cache(
    encode, tiny_wan, monkeypatch, negative
):
    settings = [*SHORT, f"model.pretrained={tiny_wan}", "validation.every=1", "trainer.max_steps=1"]
    encode("validation.negative_prompt=dull, grey", base=settings)
    monkeypatch.setattr(Wan, "load_text_encoder", None)
    result = train(
        "run", "data.train=encoded", f"validation.negative_prompt={negative}", base=settings
    )
    assert 0 < result.metrics["val/ms_ssim"] < 1
    assert "val/ms_ssim_ceiling" not in result.metrics


def test_against_webdataset_and_safetensors(encode):
    encode()
    sample = next(iter(webdataset.WebDataset("encoded/shard-000000.tar", shardshuffle=False)))
    assert load(sample["latents.safetensors"])["video"].shape[2:] == (2, 4, 4)
    assert load(sample["text.safetensors"])["text"].shape == (1, 3, 64)
    assert sample["txt"] == b"clip number 0"
    assert b'"fps": 16' in sample["json"]


def test_only_what_a_change_affects_is_encoded_again(encode):
    assert encode() == (5, 5)
    assert encode() == (0, 0)
    Path("clips/clip1.txt").write_text("another caption")
    assert encode() == (0, 1)
    write_video(Path("clips/clip2.mp4"), [flat(200)] * 6)
    assert encode() == (1, 0)
    write_clips(Path("clips"), 1, "added")
    Path("clips/clip3.mp4").unlink()
    assert encode() == (1, 1)
    encode(out="fresh")
    assert tars() == tars("fresh")
    assert encode("data.width=48") == (5, 0)
    assert encode("data.width=48", "data.fps=20") == (5, 0)
    assert not list(Path("encoded").glob(".encoding"))


def test_tars_that_are_no_longer_needed_are_removed(encode):
    assert main(["pack", "clips", "shards", "--shard-mib", "0.001"]) == 0
    encode("data.train=shards")
    assert len(tars()) == 5
    assert encode() == (0, 0)
    assert len(tars()) == 1
    assert captions("encoded") == captions("clips")


@pytest.mark.parametrize(
    ("part", "label", "redone"), [("vae", "VAE", (5, 0)), ("text_encoder", "text encoder", (0, 5))]
)
def test_a_cache_of_another_encoder_is_refused_and_then_brought_up_to_date(
    encode, tiny_wan, part, label, redone
):
    encode(base=[*SHORT, f"model.pretrained={tiny_wan}"])
    moved = [*SHORT, f"model.pretrained={shutil.copytree(tiny_wan, 'wan')}"]
    assert encode(base=moved) == (0, 0)
    file = sorted(Path("wan", part).glob("*.safetensors"))[0]
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    next(iter(weights.values())).view(-1)[0] += 1
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(UserError, match=f"another {label}"):
        train("run", "data.train=encoded", base=moved)
    assert encode(base=moved) == redone


def test_an_absent_encoder_is_trusted_only_under_the_model_that_made_the_cache(encode, tiny_wan):
    settings = [*SHORT, f"model.pretrained={shutil.copytree(tiny_wan, 'wan')}"]
    encode(base=settings)
    shutil.rmtree("wan/text_encoder")
    assert train("run", "data.train=encoded", base=settings).step == 6
    other = f"model.pretrained={Path('wan').rename('other')}"
    with pytest.raises(UserError, match="another text encoder, whose weights are not here"):
        train("elsewhere", "data.train=encoded", other, base=settings)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.height=48", "encoded as 5 frames of 32x32"),
        ("data.fps=8", "at 16 fps"),
        ("data.window=center", "from the start"),
        ("data.flip=true", "cannot be cropped, flipped"),
        ("data.latents_normalized=false", "only for Primus"),
    ],
)
def test_settings_that_the_cache_cannot_honour_are_refused(encode, change, message):
    encode()
    with pytest.raises(UserError, match=message):
        train("run", "data.train=encoded", change)


def test_an_encoding_whose_originals_have_changed_is_refused_until_it_is_made_again(encode):
    encode()
    Path("clips/clip1.txt").write_text("another caption")
    with pytest.raises(UserError, match=r"has changed since.*data\.allow_stale=true"):
        train("a", "data.train=encoded")
    train("a", "data.train=encoded", "data.allow_stale=true", "trainer.max_steps=1")
    encode()
    train("b", "data.train=encoded", "trainer.max_steps=1")
    shutil.rmtree("clips")
    assert train("b", "data.train=encoded", "trainer.max_steps=2").step == 2


def test_an_interrupted_encoding_is_refused_and_resumes_where_it_stopped(encode, monkeypatch):
    calls, codec = [], CosineCodec.encode

    def three_times(*arguments):
        if len(calls) == 3:
            raise KeyboardInterrupt
        return calls.append(1) or codec(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(CosineCodec, "encode", three_times)
        assert main(["encode", *SMALL, "data.train=clips"]) == 130
    with pytest.raises(UserError, match="has not finished"):
        train("run", "data.train=encoded")
    assert encode() == (2, 2)
    encode(out="unbroken")
    assert tars() == tars("unbroken")


def test_ranks_share_the_samples_even_of_one_shard(encode, monkeypatch):
    encode(out="alone")
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank, share in [(2, 1), (0, 2), (1, 2)]:
        monkeypatch.setenv("RANK", str(rank))
        assert encode() == (share, share)
        assert ("Train on it" in encode.printed) == (rank == 1)
    assert tars() == tars("alone")


@pytest.mark.ci
def test_two_ranks_side_by_side_under_torchrun(encode):
    assert main(["pack", "clips", "shards", "--shard-mib", "0.01"]) == 0
    encode("data.train=shards", out="alone")
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port=0",
    ]
    command = [sys.executable, *launch, "-m", "videodit", "encode", *SMALL, "data.train=shards"]
    printed = subprocess.check_output(command, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert printed.count("of 2 encoded") == 2
    assert tars() == tars("alone")


@pytest.mark.parametrize(
    "arguments",
    [["--out", "clips"], ["data.crop=random"], ["data.train=encoded", "--out", "twice"]],
)
def test_what_cannot_be_encoded_is_refused(encode, arguments):
    encode()
    before = sorted(Path().rglob("*"))
    assert main(["encode", *SMALL, "data.train=clips", *arguments]) == 2
    assert sorted(Path().rglob("*")) == before


def test_another_datasets_encoding_is_not_replaced(encode):
    encode()
    before = tars()
    assert main(["encode", *SMALL, f"data.train={write_clips(Path('other'), 2, 'other')}"]) == 2
    assert tars() == before


def test_the_printed_command_trains_without_a_false_alarm(encode, capsys):
    Path("rows.csv").write_text("video,prompt\nclip0.mp4,a caption")
    encode("data.train=rows.csv", "data.root=clips")
    assert main(shlex.split(encode.printed.rpartition("videodit ")[2])) == 0
    assert "warning" not in capsys.readouterr().out


class Mirrored(TextToVideo):
    """A task that changes the latents, and has no conditions."""

    label: ClassVar[str] = "mirrored"

    def condition(self, clip, encoders):
        return {"video": encode_target(clip, encoders).flip(-1)}, {}


def test_a_task_without_conditions_trains_on_its_encoded_latents_and_not_on_noise(encode):
    settings = [*SMALL, f"task._target_={__name__}.Mirrored", "trainer.max_steps=2"]
    encode(base=settings)
    direct, cached = (
        train(f"{name}-run", f"data.train={name}", base=settings) for name in ("clips", "encoded")
    )
    assert series(cached.dir) == series(direct.dir)


def test_masks_and_token_ids_are_stored_exactly():
    tensors = {"mask": torch.tensor([[True, False]]), "ids": torch.tensor([[257, 50_001]])}
    stored = dump_tensors(tensors)
    file = io.BytesIO(stored)
    found = read_tensors(file, Member.at(file, 0, len(stored), "safetensors"))
    torch.testing.assert_close(found, tensors)
