import pytest
import torch

from studies import qat_recovery
from tests.support.runs import SMALL, exported_weights, series, train

pytestmark = pytest.mark.ci

VARIANT = ["precision.start=3", "precision.damping=50"]


def test_the_recovery_study_scores_what_plain_runs_would(tmp_path, monkeypatch):
    """Its QAT run goes on from the dense one's checkpoint, here one step before quantizing."""
    monkeypatch.setattr(qat_recovery, "NOISE_SEEDS", [0])
    monkeypatch.setattr(qat_recovery, "FORK_POINTS", 3)
    scores = qat_recovery.measure(tmp_path / "study", SMALL, VARIANT)
    plain = train("qat", "precision=nvfp4_qat", *VARIANT, "validation.every=6")
    dense = train("dense", "validation.every=6")
    assert scores["qat"] == plain.metrics["val/ms_ssim"]
    assert scores["dense"] == dense.metrics["val/ms_ssim"] != scores["ptq"]
    (fork,) = (run for run in (tmp_path / "study").iterdir() if 1 not in series(run))
    assert torch.equal(exported_weights(fork / "export"), exported_weights("qat/export"))
