import os
import pty
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from tests.support.runs import QAT, ROOT, SHORT, SMALL
from tests.support.videos import write_clips
from videodit.cli.main import main
from videodit.models.wan import Wan

TRAIN = [sys.executable, str(ROOT / "train.py")]


@pytest.mark.parametrize("pretrained", [False, pytest.param(True, marks=pytest.mark.ci)])
def test_the_main_command_explains_itself_and_prints_no_warning(tiny_wan, pretrained):
    model = [f"model.pretrained={tiny_wan}", "data.demo_clips=1"] if pretrained else []
    model += ["validation.judge=null"] * pretrained  # which cannot be downloaded here
    command = [*TRAIN, "model=wan", "precision=nvfp4_qat", "experiment=smoke", *model]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "warning" not in result.stdout.lower()
    assert re.search(r"\d0 quantized layers: NVFP4.*kernel: ", result.stdout)
    assert re.search(r"step 5/10  loss \S+  MS-SSIM \S+  \S+ left", result.stdout)
    assert ("the small model" in result.stdout) != pretrained
    assert ("model.pretrained=Wan-AI/" in result.stdout) != pretrained
    paths = re.findall(
        r"^  (?:video|export|checkpoint|metrics) +(.*)$", result.stdout, re.MULTILINE
    )
    assert len(paths) == 5 and any(path.endswith("export-nvfp4") for path in paths)
    assert all(Path(path).exists() for path in paths)


@pytest.mark.ci
def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    command = [*TRAIN, *SMALL, "validation.every=3"]
    with (
        subprocess.Popen(command, stdout=theirs, env=environment),
        os.fdopen(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        shown = b""
        while b"metrics.jsonl" not in shown:
            shown += screen.read(4096)
    assert re.search(r"━.* step 6/6  loss \S+  MS-SSIM \S+  0:00 left", shown.decode())


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("optim.lrr=1", "optim.lrr"),
        ("data.frames=16", "data.frames=16"),
        ("data.train=missing.mp4", "missing.mp4"),
        ("data.val=missing.mp4", "data.val"),
        ("precision.include=nothing", "matches no linear"),
        ("+callbacks.export.typo=1", "callbacks.export"),
    ],
)
def test_a_mistake_exits_with_status_2_before_weights_load(override, named, monkeypatch, capsys):
    monkeypatch.setattr(Wan, "initial_weights", None)
    monkeypatch.setattr(Wan, "load_codec", None)
    assert main(["train", *SHORT, "validation.every=1", "precision=nvfp4_qat", override]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert named in message
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "arguments",
    [["--help"], *(["train", wrong] for wrong in ("optim.lrr=1", "optim.lr=-1", "data.frames=16"))],
)
def test_help_and_the_commonest_mistakes_do_not_import_torch(arguments):
    code = (
        "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules));"
        f"from videodit.cli.main import main; main({arguments})"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.splitlines()[-1] == "False"


def test_cfg_prints_the_config_without_training(capsys):
    assert main(["train", "seed=3", "--cfg", "job"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["seed"] == 3
    assert not Path("runs").exists()


def test_pack_reports_skips_as_plain_text_and_overwrites_nothing(tmp_path, capsys):
    write_clips(tmp_path / "clips", 2)
    Path("clips/[bold]x.mp4").touch()
    assert main(["pack", "clips", "shards"]) == 0
    printed = capsys.readouterr().out
    assert "skipping [bold]x.mp4" in printed
    assert "Packed 2 samples into 1 tar in shards, and skipped 1." in printed
    assert main(["pack", "clips", "shards"]) == 2
    assert main(["train", *SMALL, "data.train=shards"]) == 0


def test_the_progress_line_gives_the_epoch_of_its_own_step(tmp_path, capsys):
    data = [f"data.train={write_clips(tmp_path / 'clips', 4)}", "data.global_batch_size=1"]
    assert main(["train", *SMALL, *data, "log.every=4", "validation.every=3"]) == 0
    assert "step 3/6  epoch 0.75" in capsys.readouterr().out


def test_every_command_has_help_with_an_example_of_itself(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    commands = re.findall(r"^    (\w+)", capsys.readouterr().out, re.MULTILINE)
    assert {"train", "sensitivity", "doctor"} < set(commands)
    for command in commands:
        with pytest.raises(SystemExit):
            main([command, "--help"])
        assert f"videodit {command}" in capsys.readouterr().out.partition("examples:")[2]


def test_doctor_names_versions_and_the_kernel_that_a_run_then_uses(capsys):
    assert main(["doctor", "--accelerator=cpu"]) == 0
    found = " ".join(capsys.readouterr().out.split())
    assert f"torch {version('torch')}" in found
    assert main(["train", *SMALL, *QAT, "trainer.max_steps=1"]) == 0
    assert re.search(r"kernel: \S+ \S+", capsys.readouterr().out)[0] in found
