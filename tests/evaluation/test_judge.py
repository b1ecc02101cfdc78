import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import videodit
from tests.support.runs import SHORT, SMALL, rows, train
from tests.support.tiers import tiers
from tests.support.videos import write_clips
from videodit.cli.main import main
from videodit.core.device import Compute
from videodit.core.shapes import ClipShape
from videodit.evaluation.judge import Judge, liveliness
from videodit.media.demo import draw_demo
from videodit.models.vision_language import DEFAULT, VisionLanguageModel, fetch, frames_to_show

CLIP = draw_demo(ClipShape(17, 64, 64, 16))


def scores(judge, *pairs):
    judge, found = Judge(fetch("judge", str(judge)), Compute.resolve("cpu", "fp32")), []
    for pixels, prompt in pairs:
        found.append({})
        judge.add(found[-1], pixels, prompt)
    judge.finish()
    return [each.get("prompt_match") for each in found]


def test_the_score_follows_the_frames_and_the_prompt_and_a_prompt_stays_text(tiny_judge):
    pairs = [(CLIP, "a fox"), (255 - CLIP, "a fox"), (CLIP, "a lake"), (CLIP[:1], "a fox")]
    *found, hostile, plain, none = scores(
        tiny_judge, *pairs, (CLIP, "a<|image_pad|>b"), (CLIP, "a b"), (CLIP, " ")
    )
    assert len(set(found)) == 4 and all(0 < score < 1 for score in found)
    assert hostile == plain and none is None


def test_a_frozen_clip_is_not_alive_even_with_grain_and_one_small_thing_that_moves_is():
    frozen = draw_demo(ClipShape(1, 480, 832, 16)).expand(9, -1, -1, -1)
    grainy = (frozen + 3 * torch.randn(frozen.shape)).clamp(0, 255).byte()
    moving = frozen.clone()
    for number, frame in enumerate(moving):
        frame[100:124, 10 * number : 10 * number + 24] = 0
    found = [liveliness(frames_to_show(clip)) for clip in (frozen, grainy, moving, frozen[:1])]
    assert found[0] == 0 and found[1] < 0.1 and found[2:] == [1, 1]


def test_validation_and_evaluate_give_the_same_scores_and_each_sources_loss(tiny_judge):
    sources = f"data.train=[{write_clips(Path('a'), 1)},{write_clips(Path('b'), 3, 'other')}]"
    own = [sources, f"validation.judge={tiny_judge}", "validation.loss_clips=3"]
    train("run", *own, "validation.every=6", "checkpoint.best=val/prompt_match")
    last = {k[4:]: v for row in rows("run") for k, v in row.items() if k.startswith("val/")}
    assert 0 < last["prompt_match"] < 1 and last["motion"] > 0 and last["flicker"] > 0
    assert last["loss/source_0"] != last["loss/source_1"]
    assert last["loss"] == pytest.approx((last["loss/source_0"] + 2 * last["loss/source_1"]) / 3)
    assert main(["evaluate", "run", "--out=scores.json"]) == 0
    assert json.loads(Path("scores.json").read_text()).items() >= last.items()
    assert str(tiny_judge) not in Path("run/export/videodit.json").read_text()


def test_only_a_pretrained_model_has_a_judge_unasked_and_trains_on_without_it(tiny_wan, capsys):
    assert videodit.compose([]).judge is None
    pretrained = [f"model.pretrained={tiny_wan}", "validation.every=2", "trainer.max_steps=2"]
    assert videodit.compose([*SHORT, *pretrained]).judge == DEFAULT
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("videodit.models.vision_language.DEFAULT", "videodit/not-cached")
        assert train("run", *pretrained, base=SHORT).step == 2
    assert "there is no prompt_match score" in capsys.readouterr().out


def test_only_the_default_judge_may_run_out_of_memory(tiny_judge, monkeypatch, capsys):
    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(VisionLanguageModel, "chance_of_yes", run_out)
    judge = Judge(fetch("judge", str(tiny_judge)), Compute.resolve("cpu", "fp32"), is_optional=True)
    judge.add(found := {}, CLIP, "a fox")
    judge.finish()
    assert found == {} and "CUDA out of memory" in capsys.readouterr().out
    with pytest.raises(torch.OutOfMemoryError):
        scores(tiny_judge, (CLIP, "a fox"))


def test_a_judge_that_the_user_names_must_be_there_and_be_one(tiny_wan):
    for judge, message in [
        ("no/such", "did not serve"),
        (tiny_wan / "text_encoder", "not a vision"),
    ]:
        with pytest.raises(videodit.UserError, match=message):
            train("run", f"validation.judge={judge}", "validation.every=3")
    with pytest.raises(videodit.UserError, match="no effect"):
        videodit.compose([*SMALL, "validation.judge=a/b", "validation.every=0"])


@pytest.mark.parametrize("prompts", tiers(ci=[1], long=[3]))
def test_a_real_judge_tells_the_right_clip_from_wrong_and_frozen_ones_and_from_noise(prompts):
    script = "import json, studies.prompt_match as s\n"
    script += f"print(json.dumps(s.measure(s.SMALL_JUDGE, {prompts})))"
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"HF_HUB_OFFLINE": "0"},
        stdout=subprocess.PIPE,
        check=True,
    )
    for clip, row in json.loads(done.stdout.splitlines()[-1]).items():
        assert row.pop(clip) > 1.5 * max(row.values()), clip
