import json
import multiprocessing
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tests.support.runs import series, train
from tests.support.sources import names, open_source, stream
from tests.support.videos import flat, tar_folder, write_clips, write_image, write_tar, write_video
from videodit import UserError
from videodit.cli.main import main
from videodit.data import source
from videodit.models.wan import Wan
from videodit.training.datamodule import Steps, _unchanged

BUCKETS = ["data.buckets.sizes=[[32,64],[64,32]]", "data.frames=9", "data.buckets.frames=[5]"]


def stills(tar, prefix, count, size=(32, 32)):
    picture = write_image(Path("still.png"), size=size).read_bytes()
    members = {
        f"{prefix}{n}.{e}": v for n in range(count) for e, v in [("png", picture), ("txt", b"c")]
    }
    return write_tar(Path(tar), members)


def one_rank(data, slots, out):
    steps = Steps(data, slots, lambda sample, view: sample.read(view).name)
    loader = DataLoader(
        steps,
        None,
        sampler=range(1, 7),
        num_workers=2,
        collate_fn=_unchanged,
        multiprocessing_context="fork",
    )
    out.write_text(json.dumps([step.samples for step in loader]))


@pytest.mark.parametrize("counts", [[12], [1, 9, 2]])
def test_two_ranks_with_two_workers_each_read_every_sample_once_per_pass(counts):
    for number, count in enumerate(counts):
        stills(f"s-{number}.tar", f"s{number}-", count)
    data = stream("data.train=s-*.tar", "data.global_batch_size=4")
    start = multiprocessing.get_context("fork").Process
    ranks = [
        start(target=one_rank, args=(data, [2 * r, 2 * r + 1], Path(f"{r}.json"))) for r in (0, 1)
    ]
    for action in ("start", "join"):
        for rank in ranks:
            getattr(rank, action)()
    steps = [
        a + b
        for a, b in zip(*(json.loads(Path(f"{r}.json").read_text()) for r in (0, 1)), strict=True)
    ]
    assert steps == names(data, range(1, 7), range(4))
    first, second = (np.ravel(one_pass).tolist() for one_pass in (steps[:3], steps[3:]))
    assert len(set(first)) == len(set(second)) == 12
    assert first != second


def test_logged_shares_match_the_weights_after_a_small_source_has_run_out():
    stills("big.tar", "big", 50), stills("small.tar", "small", 1)
    mix = ["data.train=big.tar,small.tar", "data.weights=[0.95,0.05]", "data.num_workers=0"]
    result = train(
        "run", *mix, "trainer.max_steps=60", "log.sample_keys=true", "checkpoint.every=0"
    )
    small = 0
    for step, (name,) in series("run", "data/keys").items():
        small += name == "small0"
        assert series("run", "data/share/1")[step] == small / step
    assert small == result.metrics["data/epoch/1"] == 3
    assert result.metrics["data/epoch"] == 60 / 51


def test_buckets_keep_the_weights_and_each_sample_comes_once_per_pass_of_its_bucket():
    stills("a-0.tar", "a-wide", 3, (64, 32)), stills("a-1.tar", "a-square", 5)
    stills("b-0.tar", "b-wide", 4, (64, 32)), stills("b-1.tar", "b-tall", 2, (32, 64))
    data = stream("data.train=a-*.tar,b-*.tar", "data.weights=[1,3]", "data.batch_size=2", *BUCKETS)
    steps = names(data, range(1, 401), [0, 1])
    assert all(first[2:-1] == second[2:-1] for first, second in steps)
    seen = np.ravel(steps).tolist()
    from_a = sum(name[0] == "a" for name in seen)
    assert data.samples_read(400) == [from_a, 800 - from_a]
    assert from_a == pytest.approx(200, abs=4)
    for group, size in {"a-wide": 3, "a-square": 5, "b-wide": 4, "b-tall": 2}.items():
        own = [name for name in seen if name.startswith(group)]
        assert all(len(set(own[n : n + size])) == size for n in range(0, len(own) - size, size))


def test_clips_of_every_shape_and_stills_train_together(capsys):
    for name, frames, height, width in [
        ("long", 12, 34, 70),
        ("short", 6, 64, 36),
        ("small", 9, 16, 16),
    ]:
        write_video(Path(f"set/{name}.mp4"), [flat(9, height, width)] * frames)
    write_image(Path("set/still.png"), size=(99, 47))
    shapes = {
        s.name: str(s.shape)[:7]
        for s in open_source("set", *BUCKETS, "data.allow_empty_captions=true").samples()
    }
    assert shapes == {
        "long.mp4": "9x32x64",
        "short.mp4": "5x64x32",
        "small.mp4": "9x32x32",
        "still.png": "1x32x64",
    }
    settings = [
        "data.allow_empty_captions=true",
        "data.batch_size=2",
        "log.sample_keys=true",
        "validation.every=4",
    ]
    train("run", "data.train=set", *BUCKETS, *settings, "trainer.max_steps=4")
    assert sorted(series("run", "data/keys").values()) == [[name] * 2 for name in shapes]
    assert "1 upscaled" in capsys.readouterr().out


def test_the_order_follows_from_the_seed_and_the_global_batch_alone():
    stills("a.tar", "", 20)

    def order(*overrides):
        return names(
            stream("data.train=a.tar", "data.global_batch_size=2", *overrides), range(1, 11), [0, 1]
        )

    assert order() == order("data.batch_size=2", "data.num_workers=5")
    assert order("seed=1") != order() != order("data.shuffle_buffer=4")
    assert len(set(np.ravel(order("data.order=resampled")))) < 20
    assert np.ravel(order("data.order=unshuffled", "seed=5")).tolist() == [
        str(n) for n in range(20)
    ]


def test_resuming_late_opens_only_the_indexes_that_the_step_needs(monkeypatch):
    for number in range(30):
        stills(f"s-{number:02d}.tar", f"{number}-", 3)
    settings = ["data.train=s-*.tar", "data.shuffle_buffer=3"]
    walked = names(stream(*settings), range(99_990, 100_001))
    opened, load_index = [], source.load_index
    monkeypatch.setattr(
        source, "load_index", lambda shard: opened.append(shard) or load_index(shard)
    )
    assert names(stream(*settings), [100_000]) == walked[-1:]
    assert len(opened) == 1


def test_random_views_cut_the_target_and_its_extras_alike():
    frames = np.zeros((24, 32, 96, 3), np.uint8)
    frames[..., 0], frames[..., 1] = np.arange(96) * 2, np.arange(24)[:, None, None] * 10
    write_video(Path("a.mp4"), frames)
    write_video(Path("large.mp4"), frames.repeat(2, 1).repeat(2, 2))
    Path("metadata.csv").write_text("video,prompt,control_video\na.mp4,p,large.mp4")

    def views(*overrides):
        data, seen = stream("data.train=metadata.csv", *overrides), set()
        for step in range(1, 25):
            (clip,) = data.read_step(step, [0], lambda s, view: s.read(view, ["control"])).samples
            assert (clip.pixels.float() - clip.extras["control.0"]).abs().mean() < 2.5
            red, green = clip.pixels[0, :, :, 0].float(), clip.pixels[0, :, :, 1].float()
            seen.add(
                (
                    round(red.mean().item() / 16),
                    bool(red[0, 0] > red[0, -1]),
                    round(green.mean().item() / 10),
                )
            )
        return [set(values) for values in zip(*seen, strict=True)]

    assert views() == [{6}, {False}, {0}]
    assert views("data.window=center") == [{6}, {False}, {10}]
    places, flips, starts = views("data.crop=random", "data.flip=true", "data.window=random")
    assert len(places) > 4
    assert flips == {False, True}
    assert len(starts) > 8
    assert max(starts) <= 19


def test_a_small_dataset_is_not_kept_when_its_views_are_random():
    data = f"data.train={write_clips(Path('clips'), 1, frames=12)}"
    for name, keep in [("a", 16), ("b", 0)]:
        train(name, data, "data.flip=true", "data.window=random", f"data.keep_encoded={keep}")
    train("fixed", data)
    assert series("a") == series("b") != series("fixed")


def damage(packed, *numbers):
    entries = open_source(packed).entries(0)
    with Path(packed, "shard-000000.tar").open("r+b") as tar:
        for number in numbers:
            tar.seek(entries[number][1].members["target"].offset + 600)
            tar.write(b"rot")


def test_a_damaged_sample_is_redrawn_the_same_way_each_time_and_moves_no_other(capsys):
    assert main(["pack", str(write_clips(Path("clips"), 4)), "out"]) == 0
    settings = [
        "data.train=out",
        "log.sample_keys=true",
        "data.keep_encoded=0",
        "trainer.max_steps=8",
    ]
    train("before", *settings)
    damage("out", 2)
    train("a", *settings, "data.num_workers=0"), train("b", *settings, "data.num_workers=2")
    before, after = series("before", "data/keys"), series("a", "data/keys")
    assert after == series("b", "data/keys")
    assert [after[n] == before[n] for n in before] == [before[n] != ["clip2.mp4"] for n in before]
    printed = capsys.readouterr().out
    assert printed.count("skipping clip2.mp4") == printed.count("skipped     1 sample") == 2


@pytest.mark.parametrize(
    ("damaged", "message"), [((0, 1, 2), "3 of the 4"), ((0, 1, 2, 3), "in a row")]
)
def test_too_many_samples_that_fail_late_stop_the_run(damaged, message):
    assert main(["pack", str(write_clips(Path("clips"), 4)), "out"]) == 0
    damage("out", *damaged)
    with pytest.raises(UserError, match=message):
        train("run", "data.train=out", "data.keep_encoded=0")


def test_one_batch_can_be_repeated_with_fresh_noise():
    tar_folder(Path("a.tar"), write_clips(Path("clips"), 5))
    train(
        "run",
        "data.train=a.tar",
        "data.repeat_batch=true",
        "data.batch_size=2",
        "log.sample_keys=true",
        "optim.lr=0",
    )
    assert Counter(map(tuple, series("run", "data/keys").values())).most_common()[0][1] == 6
    assert len(set(series("run").values())) == 6


def test_synthetic_data_needs_no_files_and_no_encoder(monkeypatch):
    (
        monkeypatch.setattr(Wan, "load_codec", None),
        monkeypatch.setattr(Wan, "load_text_encoder", None),
    )
    train("a", "data=synthetic")
    torch.manual_seed(1)
    train("b", "data=synthetic", "data.keep_encoded=0")
    assert series("a") == series("b")
    assert series("a")[1] == pytest.approx(2, rel=0.2)  # the variance of noise minus unit latents
