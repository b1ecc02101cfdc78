"""The FLOPs of a family that states none."""

import pytest

import videodit
from videodit.core.batch import Batch
from videodit.core.device import Compute
from videodit.core.seeding import Slot
from videodit.planning.dry_run import noise_clip
from videodit.planning.flops import forward_flops


def stated_and_silent(overrides, **methods):
    """Return a shipped family, a subclass of it without `forward_flops`, and a batch."""
    config = videodit.compose([*overrides.split(), "data.frames=9"])
    clip = noise_clip(config, Compute.resolve("cpu", "fp32"), config.data.shape)
    methods["forward_flops"] = videodit.Family.forward_flops
    silent = type("Silent", (type(config.model),), {"__module__": __name__, **methods})
    batch = Batch.collate([Slot(0, 1, 0), Slot(0, 1, 1)], [clip, clip], {}, {})
    return config.model, silent(**config.model.model_dump()), batch


@pytest.mark.parametrize("overrides", ["task=pairs", "task=vace", "model=ltx2 model.audio=true"])
def test_the_counted_flops_are_those_of_the_closed_forms(overrides):
    stated, silent, batch = stated_and_silent(overrides)
    assert forward_flops(silent, batch) == forward_flops(stated, batch)


def test_a_model_that_needs_its_data_is_asked_to_state_its_flops():
    _, silent, batch = stated_and_silent("", velocity=lambda _, model, x, s, c: s.nonzero())
    with pytest.raises(videodit.UserError, match="give its Family a forward_flops"):
        forward_flops(silent, batch)
