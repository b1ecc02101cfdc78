import importlib
import os
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import torch

from tests.support.videos import footage
from videodit import UserError
from videodit.evaluation.frechet import Features, Inception, Moments, Statistics
from videodit.evaluation.significance import Difference

CPU = torch.device("cpu")


def statistics(*batches):
    moments = Moments(batches[0].shape[1])
    for batch in batches:
        moments.add(batch)
    return moments.statistics()


def test_the_distance_is_that_of_numpy_and_scipy():
    a, b = (
        torch.randn(200, 8).double() @ torch.randn(8, 8).double() + 3,
        torch.randn(300, 8).double(),
    )
    first, second = np.cov(a.T), np.cov(b.T)
    root = scipy.linalg.sqrtm(first @ second).real
    expected = (a.mean(0) - b.mean(0)).square().sum() + np.trace(first + second - 2 * root)
    assert statistics(*a.split(64)).distance(statistics(b)) == pytest.approx(float(expected))


def test_it_is_finite_for_one_picture_and_for_fewer_pictures_than_features():
    few, one = statistics(torch.randn(3, 32)), statistics(torch.ones(1, 32))
    assert few.distance(few) == pytest.approx(0, abs=1e-4)
    assert one.distance(few) == pytest.approx(
        float((few.mu - 1).square().sum() + few.sigma.trace())
    )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"mu": np.zeros(4)}, "is not an .npz file with the arrays mu and sigma"),
        ({"mu": np.array([print]), "sigma": np.eye(4)}, "is not an .npz file"),
        ({"mu": np.zeros(3), "sigma": np.eye(3)}, "these features are 4 wide"),
        ({"mu": np.full(4, np.nan), "sigma": np.eye(4)}, "holds an inf or a NaN"),
    ],
)
def test_unfit_statistics_are_refused(arrays, message):
    np.savez("real.npz", **arrays)
    with pytest.raises(UserError, match=message):
        Statistics.load(Path("real.npz"), 4)


@pytest.mark.parametrize("seeds", [2, 3, 5, 6, 12])
def test_the_margin_of_a_difference_is_students(seeds):
    a, b = torch.randn(2, seeds).tolist()
    low, high = scipy.stats.ttest_rel(a, b).confidence_interval()
    found = Difference.paired(a, b)
    assert found.margin == pytest.approx((high - low) / 2, rel=2e-3)
    assert found.within_noise == (low < 0 < high)


@pytest.mark.ci
def test_inception_computes_what_torch_fidelitys_does(monkeypatch):
    # Its __init__ needs torchvision, and its network does not.
    package = types.ModuleType("torch_fidelity")
    package.__path__ = [str(Path(sys.prefix, "readers", "torch_fidelity"))]
    monkeypatch.setitem(sys.modules, "torch_fidelity", package)
    module = importlib.import_module("torch_fidelity.feature_extractor_inceptionv3")
    with monkeypatch.context() as patch:
        patch.setattr(module, "load_state_dict_from_url", lambda *_, **__: None)
        patch.setattr(torch.nn.Module, "load_state_dict", lambda *_, **__: None)
        theirs = module.FeatureExtractorInceptionV3("inception", ["2048"])
    for name, tensor in theirs.state_dict().items():
        if name.endswith("conv.weight"):
            torch.nn.init.kaiming_normal_(tensor)
        elif ".bn." in name and tensor.is_floating_point():
            tensor.add_(0.1 * torch.rand_like(tensor))
    torch.save(theirs.state_dict(), "inception.pth")
    pictures = torch.randint(256, (2, 3, 299, 299), dtype=torch.uint8)
    # It centres pixels at 128, where pytorch-fid, whose scores these are, takes 127.5.
    found = Inception(theirs.state_dict(), "", CPU)(pictures / 256)
    torch.testing.assert_close(found, theirs(pictures)[0], rtol=1e-3, atol=1e-4)
    assert (found[0] - found[1]).abs().max() > 0.01
    features = Features("", "inception.pth", CPU)
    assert (features.metric, features(pictures[0, :, :20, :30].movedim(0, -1)[None]).shape) == (
        "fid",
        (1, 2048),
    )
    torch.save(theirs.state_dict() | {"fc.weight": torch.zeros(1000, 2048)}, "imagenet.pth")
    with pytest.raises(UserError, match="is not the Inception of FID"):
        Features("", "imagenet.pth", CPU)


@pytest.mark.ci
def test_real_dinov2_finds_a_clip_nearer_to_its_own_scene_than_to_another():
    """The one test that downloads: facebook/dinov2-small."""
    script = "from videodit.cli.main import main\n"
    for name, clip, window in [
        ("a", "bigbuckbunny", "start"),
        ("b", "bigbuckbunny", "center"),
        ("c", "bikes", "start"),
    ]:
        words = [
            f"data.train={footage(f'{clip}.mp4')}",
            f"data.window={window}",
            f"--out={name}.npz",
        ]
        script += f"assert main(['statistics', '--network=facebook/dinov2-small', *{words}]) == 0\n"
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True
    )
    a, b, c = (Statistics.load(Path(f"{name}.npz"), 384) for name in "abc")
    assert 0 < a.distance(b) < a.distance(c)
