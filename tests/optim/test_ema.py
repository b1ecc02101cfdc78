"""The moving average of the weights."""

import pytest
import torch

from tests.support.runs import exported_weights, signal_at, train
from videodit.core.signals import Stopped

SLOW = ["ema.decay=0.999", "checkpoint.every=0"]


@pytest.mark.ci
def test_a_short_run_exports_what_it_trained_and_the_same_after_a_resume():
    train("start", "trainer.max_steps=1")
    for run, decay in [("plain", "ema.decay=0"), ("averaged", SLOW[0])]:
        train(run, *SLOW, decay, "init_from=start")
    start, plain, averaged = (
        exported_weights(f"{r}/export") for r in ("start", "plain", "averaged")
    )
    assert 0.8 < (averaged - start).norm() / (plain - start).norm() < 1

    with pytest.raises(Stopped):
        train("resumed", *SLOW, "init_from=start", signal_at(3, "SIGTERM"))
    train("resumed", *SLOW, "init_from=start")
    assert torch.equal(exported_weights("resumed/export"), averaged)
