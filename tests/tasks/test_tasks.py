from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import videodit
from tests.support.conditions import picture, write_dataset
from tests.support.models import first_clips
from tests.support.runs import QAT, SMALL, series, train
from videodit import UserError
from videodit.cli.main import main
from videodit.core.batch import Batch
from videodit.core.seeding import Slot
from videodit.core.shapes import ClipShape
from videodit.tasks.vace import draw_mask

VIDEO = [picture(n) for n in range(5)]
LEFT = np.pad(np.full((32, 12, 3), 255, np.uint8), ((0, 0), (0, 20), (0, 0)))
FORMS = [
    "task=i2v", "task=i2v model.variant=nano-ti2v", "task=flf2v", "task=vace task.masks=[]",
    "task=pairs",
]  # fmt: skip


@pytest.fixture
def dataset(tmp_path):
    rows = [
        {"video": VIDEO[::step], "source_image": picture(9 + step), "mask": LEFT,
         "reference_image": picture(7)}
        for step in (1, -1)
    ]  # fmt: skip
    return write_dataset(tmp_path / "data", rows)


@pytest.mark.parametrize("form", FORMS)
def test_encoded_and_on_the_fly_runs_have_the_same_losses(dataset, form):
    settings = [*SMALL, *QAT, *form.split(), "task.loss_mask=true", "data.caption_dropout=0.5"]
    assert main(["encode", *settings, f"data.train={dataset}", "--out", "encoded"]) == 0
    settings += ["validation.every=6", "validation.timesteps=[500]"]
    train("pixels", f"data.train={dataset}", base=settings)
    train("latents", "data.train=encoded", base=settings)
    for key in ("train/loss", "val/loss"):
        assert series("latents", key) == series("pixels", key)
    with pytest.raises(UserError, match=r"was encoded for task=\w+ with loss masks"):
        train("other", "data.train=encoded")


def test_a_changed_source_picture_is_encoded_again(dataset, capsys):
    command = ["encode", *SMALL, "task=pairs", f"data.train={dataset}", "--out", "encoded"]
    main(command)
    before = first_clips(2, *SMALL, "task=pairs", "data.train=encoded")
    Image.fromarray(picture(99)).save(dataset.with_name("source_image1.png"))
    main(command)
    after = first_clips(2, *SMALL, "task=pairs", "data.train=encoded")
    same = [
        torch.equal(a.conditions["prefix"], b.conditions["prefix"])
        for (_, a), (_, b) in zip(before, after, strict=True)
    ]
    assert same == [True, False]


@pytest.mark.parametrize("form", ["task=flf2v", "task=vace", "task=pairs"])
def test_synthetic_data_has_the_shapes_of_real_data(form):
    ((_, real),) = first_clips(1, *SMALL, form, "data.frames=1" if "pairs" in form else "seed=0")
    size = f"data.frames={real.shape.frames}"
    ((_, made),) = first_clips(1, *SMALL, form, size, "data=synthetic")
    assert {k: x.shape for k, x in made.conditions.items()} == {
        k: x.shape for k, x in real.conditions.items()
    }


def test_a_loss_mask_is_the_share_of_each_latents_pixels_that_are_white(dataset):
    overrides = [*SMALL, f"data.train={dataset}", "task.loss_mask=true"]
    ((_, clip),) = first_clips(1, *overrides)
    batch = Batch.collate([Slot(0, 1, 0)], [clip])
    problem = videodit.compose(overrides).task.add_noise(batch, batch.noise(), torch.ones(1))
    off_by = torch.tensor([1.0, 2.0, 50.0, 50.0])  # by column; the mask covers one and a half
    error = problem.squared_error({"video": problem.target["video"] + off_by})
    assert error.item() == pytest.approx((1 + 0.5 * 4) / 1.5, rel=1e-4)


def test_drawn_masks_are_of_their_kind_and_differ_between_slots():
    shape, slots = ClipShape(9, 32, 48, 16), [Slot(0, step, 0) for step in range(30)]
    for slot in slots:
        inner, outer, later = (
            draw_mask([k], shape, slot) for k in ("inpaint", "outpaint", "extend")
        )
        assert 1 / 16 <= inner.float().mean() <= 9 / 16
        assert torch.equal(outer, ~inner)
        assert not later[0].any()
        assert later[4:].all()
    assert len({draw_mask(["inpaint"], shape, slot).sum().item() for slot in slots}) > 20


def test_what_a_drawn_mask_hides_reaches_no_condition(tmp_path):
    def control(name, later):
        data = write_dataset(tmp_path / name, [{"video": [picture(0)] * 3 + [later] * 2}])
        ((clip, encoded),) = first_clips(
            1, *SMALL, "task=vace", "task.masks=[extend]", f"data.train={data}"
        )
        return clip, encoded.conditions["control"]

    (_, one), (_, other) = control("a", picture(1)), control("b", picture(2))
    assert not one[:, 40:80].any()
    assert (one - other).abs().max() < 0.2  # H.264 loses up to 0.1, and not the same each time


def test_pairs_start_at_the_noised_source_and_hide_it_from_a_share_of_samples(dataset):
    overrides = [*SMALL, "task=pairs", f"data.train={dataset}", "task.flow_from=source"]
    task, ((_, clip),) = videodit.compose(overrides).task, first_clips(1, *overrides)
    batch = Batch.collate([Slot(0, 1, n) for n in range(400)], [clip] * 400)
    problem = task.add_noise(batch, noise := batch.noise(), torch.ones(400))
    start = clip.conditions["prefix"] + 0.5 * noise["video"]
    torch.testing.assert_close(problem.latents["video"], start)
    torch.testing.assert_close(problem.target["video"], start - clip.latents["video"])
    shown = (
        task.varied(task.add_noise(batch, batch.noise(), torch.ones(len(batch.slots))), batch)
        .conditions["prefix"]
        .flatten(1)
        .any(dim=1)
    )
    assert shown.float().mean() == pytest.approx(0.9, abs=0.04)


def test_pairs_are_guided_on_the_source_and_shown_as_a_grid():
    settings = ["task=pairs", "validation.every=6", "validation.clips=3", "optim.lr=0.02"]
    plain, guided = train("plain", *settings), train("guided", *settings, "validation.guidance=3")
    assert plain.metrics["val/ms_ssim"] != guided.metrics["val/ms_ssim"]
    grid = np.asarray(Image.open("plain/videos/step-000006/grid.png"))
    assert grid.shape == (3 * 32, 3 * 32, 3)
    (clip, _), *_ = first_clips(1, *SMALL, "task=pairs")
    assert np.array_equal(grid[:32, 64:], clip.pixels[0])
    assert np.abs(grid[:32, :32] - clip.extras["source.0"][0].numpy().astype(int)).mean() < 15


def test_a_prompt_with_a_picture_is_validated_on_and_one_without_is_named(tmp_path, capsys):
    val = write_dataset(tmp_path / "val", [{"source_image": picture(1)}, {"caption": "bare"}])
    train("run", "task=i2v", f"data.val={val}", "validation.every=6")
    assert len(list(Path("run/videos/step-000006").glob("*.mp4"))) == 1
    assert "needs a video, or an image for each given frame" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "rows", "message"),
    [
        ("task=pairs", [{"video": VIDEO}], "has no source picture"),
        ("task=i2v", [{"image": VIDEO[0]}], "it is a still"),
        ("task.loss_mask=true", [{"video": VIDEO}], "no sample has a mask"),
        (
            "task=vace data.batch_size=2",
            [{"video": VIDEO}, {"video": VIDEO, "reference_image": VIDEO[0]}],
            "use data.batch_size=1",
        ),
    ],
)
def test_data_that_does_not_suit_the_task_is_refused(tmp_path, overrides, rows, message):
    with pytest.raises(UserError, match=message):
        train("run", *overrides.split(), f"data.train={write_dataset(tmp_path / 'data', rows)}")
