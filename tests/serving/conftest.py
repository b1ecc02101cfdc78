import functools

import pytest

from tests.support import ltx2
from tests.support.runs import QAT, SHORT, train
from tests.support.sounds import write_mixed


@pytest.fixture(scope="session")
def run(tiny, tiny_ltx2, tmp_path_factory):
    """From a kind of model, and more overrides, to the folder of a short QAT run."""
    clips = write_mixed(tmp_path_factory.mktemp("clips"), (300, 900))

    @functools.cache
    def trained(kind="t2v", *overrides, precision=tuple(QAT)):
        base = [*ltx2.SHORT, "model=ltx2"] if kind[0] == "2" else SHORT
        model = tiny_ltx2(kind) if kind[0] == "2" else tiny(kind)
        base = [*base, f"model.pretrained={model}", f"data.train={clips}", "optim.lr=1e-3"]
        base += [
            "trainer.max_steps=2",
            "validation.every=2",
            "validation.loss_clips=2",
            "validation.timesteps=[500]",
        ]
        base += ["precision.compute_dtype=fp32"]
        return train(tmp_path_factory.mktemp("run"), *precision, *overrides, base=base).dir

    return trained
