"""The defaults of `method=dmd2` for `nano` were chosen on other stretches, with another seed."""

import os
import subprocess
import sys

import pytest

from studies import distillation
from tests.support.videos import footage

pytestmark = pytest.mark.long

VIDEOS = ["bikes.mp4", "bigbuckbunny.mp4", "carphone_pristine.mp4"]


def test_a_three_step_student_beats_its_teacher_at_three_steps_and_keeps_its_variety():
    fetch = "import transformers; transformers.AutoModel.from_pretrained('facebook/dinov2-small')"
    subprocess.run(
        [sys.executable, "-c", fetch], env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True
    )
    results = distillation.main([str(footage(name)) for name in VIDEOS])
    assert len(results) == 3
    for result in results:
        student = result["student"]
        assert student["fd_dinov2"] < result["teacher, 3 Euler steps"]["fd_dinov2"]
        assert student["clips"] >= 5
        assert student["commonest"] < 0.5
