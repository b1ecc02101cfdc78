import os
import subprocess
import sys
import zipfile

import pytest

from tests.support.runs import ROOT


@pytest.mark.ci
def test_the_wheel_trains_outside_the_checkout_without_a_compiler(tmp_path):
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, ROOT]
    subprocess.run(build, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("videodit-*.whl"))) as wheel:
        assert "videodit/quant/kernels/nvfp4_cpu.cpp" in wheel.namelist()
        wheel.extractall(tmp_path / "site")
    code = (
        "import videodit; from videodit.config.compose import CONFIG_DIR; print(CONFIG_DIR);"
        "videodit.train(videodit.compose(['experiment=smoke', 'precision=nvfp4_qat',"
        "'trainer.accelerator=cpu']))"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "CXX": "no-such-compiler"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.startswith(str(tmp_path / "site"))
    assert "kernel: plain PyTorch" in printed
    assert list(tmp_path.glob("runs/*/export/transformer/config.json"))
