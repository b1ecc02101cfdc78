import functools
import os
import re
import signal
import sys
from pathlib import Path

# Before any library reads them: the tests reach no network.
os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
LEFT_OUT = {}
signal.signal(
    signal.SIGHUP, signal.SIG_DFL
)  # under nohup, runs would rightly ignore the tests' own


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def pytest_deselected(items):
    """Only the workers collect, and each tells the main process when it ends."""
    long = sum(item.get_closest_marker("long") is not None for item in items)
    ci = sum(bool(i.get_closest_marker("ci") and not i.get_closest_marker("long")) for i in items)
    LEFT_OUT.update({"make test-ci": ci, "make test-long": long})
    getattr(items[0].config, "workeroutput", {})["left_out"] = LEFT_OUT


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    LEFT_OUT.update(getattr(node, "workeroutput", {}).get("left_out", {}))


def pytest_terminal_summary(terminalreporter):
    for command, count in LEFT_OUT.items():
        if count:
            terminalreporter.write_line(f"Left out {count} tests that `{command}` runs.")


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    for name in ("VIDEODIT_CACHE", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp(name.lower()))


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def mine(monkeypatch):
    """The folder of files that `docs/extending.md` shows, each named in its first line."""
    page = (Path(__file__).parents[1] / "docs/extending.md").read_text()
    for name, text in re.findall(r"```\w+\n# (mine/\S+)\n(.*?)```", page, re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield Path("mine")
    for name in ("my_callback", "my_code", "my_family", "my_format", "my_fp4", "my_task"):
        sys.modules.pop(name, None)


@pytest.fixture
def no_dinov2(monkeypatch):
    """Reports go without DINOv2 and the judge, even on a machine that has them cached."""
    monkeypatch.setattr("videodit.models.vision_language.DEFAULT", "videodit/not-cached")
    monkeypatch.setattr("videodit.evaluation.compare.DINOV2", "videodit/not-cached")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """From a kind of Wan pipeline to the folder of a tiny one."""
    from tests.support.pipelines import save_tiny_wan

    return functools.cache(lambda kind: save_tiny_wan(tmp_path_factory.mktemp("tiny-wan"), kind))


@pytest.fixture(scope="session")
def tiny_wan(tiny):
    return tiny("t2v")


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """The overrides of the run that every layout repeats. Its first step moves every weight."""
    from tests.support.layouts import SHARED
    from tests.support.runs import train
    from tests.support.videos import write_clips

    folder = tmp_path_factory.mktemp("shared")
    settings = [*SHARED, f"data.train={write_clips(folder / 'clips', 5)}"]
    train(folder / "start", "optim.lr=0.02", "validation.every=0", base=settings)
    return [*settings, f"init_from={folder / 'start'}"]


@pytest.fixture(scope="session")
def one_process(shared, tmp_path_factory):
    """The folder of that run in one process, with accumulation."""
    from tests.support.runs import train

    return train(tmp_path_factory.mktemp("one-process"), base=shared).dir


@pytest.fixture(scope="session")
def tiny_ltx2(tmp_path_factory):
    """From a version of LTX-2 to the folder of a tiny pipeline."""
    from tests.support.ltx2 import save_tiny_ltx2

    return functools.cache(lambda version: save_tiny_ltx2(tmp_path_factory.mktemp("ltx2"), version))


@pytest.fixture(scope="session")
def run(tiny, tiny_ltx2, tmp_path_factory):
    """From a kind of model, and more overrides, to the folder of a short QAT run."""
    from tests.support import ltx2
    from tests.support.runs import QAT, SHORT, train
    from tests.support.sounds import write_mixed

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


@pytest.fixture(scope="session")
def tiny_judge(tmp_path_factory):
    from tests.support.judge import save_tiny_judge

    return save_tiny_judge(tmp_path_factory.mktemp("judge"))
