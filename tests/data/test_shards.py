"""Other tools' tars and TFRecords, read as they are."""

import json
import os
import tarfile
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.records import example, pickled, record
from tests.support.runs import SHORT, series, train
from tests.support.sources import captions, open_source, read_all, reasons
from tests.support.videos import grey, tar_folder, write_clips, write_grey, write_tar
from videodit import UserError
from videodit.cli.main import main
from videodit.core.errors import Unusable
from videodit.data.shards import store
from videodit.data.shards.tfrecord import parse_example

# Written by TensorFlow 2.22, with latents = [[1.0, 2.0]] and timesteps = 125.
FROM_TENSORFLOW = bytes.fromhex(
    "3d000000000000006049f1ec0a3b0a250a076c6174656e7473121a0a180a1608011208120208011202080222080000"
    "803f000000400a120a0974696d65737465707312051a030a017df79f7401"
)


@pytest.fixture
def video():
    return write_grey(Path("a.mp4"), 50).read_bytes()


@pytest.fixture
def wan(tiny_wan):
    return [*SHORT, f"model.pretrained={tiny_wan}"]


def test_foreign_tars_are_indexed_side_by_side_once_and_elsewhere(monkeypatch):
    for number, prefix in enumerate("ab"):
        tar_folder(Path(f"s-{number:03d}.tar"), write_clips(Path(prefix), 2, prefix))
    listing, index_tar, together = sorted(Path().iterdir()), store.index_tar, threading.Barrier(2)
    monkeypatch.setattr(store, "index_tar", lambda shard: (together.wait(20), index_tar(shard))[1])
    expected = {f"{prefix}{n}": f"{prefix} number {n}" for prefix in "ab" for n in range(2)}
    for pattern in ("s-{000..001}.tar", "s-{000,001}.tar", "s-*.tar", "."):
        assert captions(pattern) == expected
        monkeypatch.setattr(store, "index_tar", None)
    assert sorted(Path().iterdir()) == listing


def test_a_tars_caption_is_found_under_its_other_usual_names(video):
    members = {"0.mp4": video, "0.caption": b"a member", "1.mp4": video}
    write_tar(Path("a.tar"), members | {"1.json": b'{"caption": null, "prompt": "a key"}'})
    assert captions("a.tar") == {"0": "a member", "1": "a key"}


def test_video2datasets_tars(video):
    def facts(status, caption=None):
        return json.dumps({"url": "u", "status": status, "caption": caption}).encode()

    members = {"0.mp4": video, "0.json": facts("success", "json"), "0.txt": b"txt"}
    members |= {"1.mp4": video, "1.json": facts("success", "only json"), "1.txt": b""}
    members |= {"2.mp4": video, "2.json": facts("success"), "2.txt": b""}
    members |= {"3.json": facts("failed_to_download")}
    Path("set").mkdir()
    write_tar(Path("set/00000.tar"), members), write_tar(Path("set/00001.tar"), {})
    Path("set/00000.parquet").touch(), Path("set/00000_stats.json").touch()
    assert open_source("set").stats.layouts == ["video2dataset tars"]
    assert captions("set") == {"0": "txt", "1": "only json", "2": ""}
    skipping = open_source("set", "data.allow_empty_captions=false")
    assert sorted(reasons(skipping)) == ["00000.tar/3", "2"]
    assert main(["pack", "set", "packed"]) == 0
    assert captions("packed") == captions("set")


def test_members_that_are_not_grouped_are_regrouped(video):
    write_tar(Path("a.tar"), {"./a.mp4": video, "./b.mp4": video, "./b.txt": b"B", "./a.txt": b"A"})
    assert captions("a.tar") == {"a": "A", "b": "B"}


def test_a_member_that_leads_out_of_the_tar_is_a_counted_skip(video):
    write_tar(Path("a.tar"), {"a.mp4": video, "a.txt": b"A", "../x": video})
    assert reasons(open_source("a.tar")) == {"a.tar/../x": "its name leads out of the tar"}


def test_a_lost_index_is_rebuilt_with_the_original_names():
    assert main(["pack", str(write_clips(Path("clips"), 2)), "out"]) == 0
    Path("out/shard-000000.tar.index.json").unlink()
    assert captions("out") == captions("clips")


def test_an_index_from_a_later_release_is_refused(video):
    write_tar(Path("a.tar"), {"a.mp4": video, "a.txt": b"A"})
    Path("a.tar.index.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="upgrade videodit"):
        open_source("a.tar")


@pytest.mark.parametrize("damage", ["in a member", "between members", "gzip", "huge", "twice"])
def test_a_damaged_tar_is_refused(video, damage):
    tar = write_tar(Path("a.tar"), {"a.txt": b"A", "a.mp4": video})
    if damage in ("gzip", "twice"):
        with tarfile.open(tar, "w:gz" if damage == "gzip" else "a") as archive:
            archive.add("a.mp4")
    elif damage == "huge":
        header = tarfile.TarInfo("a.mp4")
        header.size = 2**40
        tar.write_bytes(header.tobuf(tarfile.GNU_FORMAT))
    else:
        os.truncate(tar, 1024 if damage == "between members" else 2000)
    with pytest.raises(UserError, match="two members" if damage == "twice" else "not a whole"):
        open_source(tar)


def test_a_missing_shard_in_a_pattern_is_named(video):
    write_tar(Path("s-0.tar"), {"a.mp4": video, "a.txt": b"A"})
    with pytest.raises(UserError, match=r"s-1\.tar \(from .*\) does not exist"):
        open_source("s-{0..1}.tar")


def test_primus_raw_shards():
    frames = torch.linspace(-1, 1, 6).view(1, 6, 1, 1).expand(3, 6, 48, 64).half()
    write_tar(Path("a.tar"), {"s.frames": pickled(frames), "s.txt": b"/etc/hostname"})
    (clip,) = read_all(open_source("a.tar")).values()
    assert clip.caption == "/etc/hostname"
    assert clip.pixels.shape == (5, 32, 32, 3)
    assert [grey(frame) for frame in clip.pixels] == [0, 50, 100, 150, 200]


class Payload:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    "value", [Payload(), {"frames": torch.zeros(1)}, torch.zeros(3, 5, 4, 4).long()]
)
def test_a_pickle_that_is_not_a_plain_tensor_is_a_counted_skip(video, value):
    write_tar(
        Path("a.tar"), {"a.mp4": video, "a.txt": b"A", "b.frames": pickled(value), "b.txt": b"B"}
    )
    assert "not a plain" in reasons(open_source("a.tar"))["a.tar/b"]
    assert not Path("unpickled").exists()


def test_both_trainers_latents_train_alike_and_are_normalised_exactly_once(tiny_wan, wan):
    vae = json.loads((tiny_wan / "vae" / "config.json").read_text())
    mean, std = (
        torch.tensor(vae[key]).view(16, 1, 1, 1) for key in ("latents_mean", "latents_std")
    )
    latents, text = torch.randn(16, 2, 4, 6), torch.randn(7, 32).bfloat16()
    padded = torch.cat([text.float(), torch.zeros(505, 32)])
    for name, stored in [("raw", latents * std + mean), ("normalised", latents)]:
        Path(name).mkdir()
        Path(name, "file_00-1.tfrec").write_bytes(
            record(example(latents=stored, encoder_hidden_states=padded))
        )
        Path(name, "file_01-0.tfrec").touch()
        members = {"s.latents.pth": pickled(stored), "s.encoder_hidden_states.pth": pickled(text)}
        write_tar(Path(f"{name}.tar"), members | {"s.caption.txt": b"a caption"})
    (clip,) = read_all(open_source("normalised", base=wan)).values()
    assert torch.equal(clip.latents["video"][0], latents)
    assert str(clip.shape) == "5x32x48 at 16 fps"

    runs = [["normalised"], ["raw.tar"], ["raw", "data.latents_normalized=false"]]
    runs += [["normalised.tar", "data.latents_normalized=true"]]
    for number, (pattern, *switch) in enumerate(runs):
        train(f"run{number}", f"data.train={pattern}", "precision=fp32", *switch, base=wan)
        assert series(f"run{number}") == pytest.approx(series("run0"), rel=1e-5)


def test_latents_of_another_model_are_refused():
    Path("a.tfrec").write_bytes(
        record(example(latents=torch.ones(16, 1, 2, 2), encoder_hidden_states=torch.ones(1, 64)))
    )
    with pytest.raises(UserError, match=r"latents have shape \[16, 1, 2, 2\]"):
        open_source("a.tfrec")


def test_against_a_record_that_tensorflow_wrote():
    assert record(example(latents=torch.tensor([[1.0, 2.0]]), timesteps=125)) == FROM_TENSORFLOW
    payload = FROM_TENSORFLOW[12:-4]
    dtype, shape, (start, end) = parse_example(payload)["latents"]
    assert (dtype, shape) == ("F32", [1, 2])
    assert payload[start:end] == torch.tensor([1.0, 2.0]).numpy().tobytes()


def test_damaged_tfrecords_are_skipped_or_refused(wan):
    good = record(example(latents=torch.ones(16, 1, 2, 2), encoder_hidden_states=torch.ones(1, 32)))
    Path("a.tfrec").write_bytes(2 * good + good[:90] + b"!" + good[91:] + FROM_TENSORFLOW)
    assert list(reasons(open_source("a.tfrec", base=wan)).values()) == [
        "its checksum is wrong",
        "it has no encoder_hidden_states",
    ]
    for tail in (good[:5], good[:-1], record(b"", length=2**60)):
        Path("b.tfrec").write_bytes(good + tail)
        with pytest.raises(UserError, match=f"truncated.* from byte {len(good)}"):
            open_source("b.tfrec", base=wan)


@given(st.lists(st.integers(1, 200), min_size=1, max_size=2), st.integers(0, 2**40))
def test_any_tensor_is_parsed_back_beside_any_integer(shape, number):
    tensor = torch.randn(shape)
    payload = example(timesteps=number, latents=tensor)
    tensors = parse_example(payload)
    assert tensors["latents"].shape == shape
    assert payload[slice(*tensors["latents"].data)] == tensor.numpy().tobytes()


@given(st.integers(0, 60), st.binary(max_size=12), st.integers(0, 61))
def test_any_damage_to_an_example_is_noticed_or_harmless(position, junk, end):
    payload = FROM_TENSORFLOW[12:-4]
    payload = payload[:position] + junk + payload[max(end, position) :]
    try:
        tensors = parse_example(payload)
    except Unusable:
        return
    assert all(
        0 <= tensor.data.start <= tensor.data.end <= len(payload) for tensor in tensors.values()
    )


def test_dotted_names_in_a_tar_keep_their_own_captions(video):
    stems = ["a", "a.1", "a.2", "b.v1.5"]
    members = {f"{s}.{e}": v for s in stems for e, v in [("mp4", video), ("txt", s.encode())]}
    write_tar(Path("a.tar"), members | {"a.depth.mp4": video})
    assert captions("a.tar") == {stem: stem for stem in stems}
    assert reasons(open_source("a.tar")) == {}
