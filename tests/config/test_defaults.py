"""Each setting has one default, which is the best known and gives way where it cannot apply."""

import math
from pathlib import Path

import pytest

from videodit import UserError, compose
from videodit.core.shapes import ClipShape
from videodit.sampling import sigma_schedule

DISTILLED = "model=ltx2 model.variant=2.3-distilled"
RECIPE = "experiment=lora_wan_1_3b data.trigger=ohwx"
REAL = "model.variant=t2v-1.3b"


@pytest.mark.parametrize(
    ("overrides", "key", "expected"),
    [
        (DISTILLED, "method.guidance", 3),
        ("model=ltx2 model.variant=2.3", "method.guidance", 1),
        (f"{DISTILLED} task=pairs", "method.guidance", 1),
        (f"{DISTILLED} method.teacher_weight=1", "method.guidance", 1),
        ("experiment=ltx2_overfit", "method.guidance", 1),
        (RECIPE, "method.preservation_weight", 1),
        ("experiment=lora_wan_1_3b", "method.preservation_weight", 0),
        (f"{RECIPE} adapter=none", "method.preservation_weight", 0),
        (f"{RECIPE} strategy=deepspeed", "method.preservation_weight", 0),
        (f"{RECIPE} method=dmd2", "method.guidance", 3),
        ("adapter=lora init_from=run", "adapter.also_train", "^((vace_)?patch_embedding|proj_out)"),
        ("model=ltx2 adapter=lora init_from=run", "adapter.also_train", "^(audio_)?proj_(in|out)"),
        (f"{REAL} adapter=lora init_from=run", "adapter.also_train", None),
        (REAL, "data.window", "all"),
        (REAL, "data.buckets.auto", True),
        (f"{REAL} data.buckets.frames=[17]", "data.buckets.auto", False),
        (f"{REAL} validation.guidance=1", "validation.negative_prompt", ""),
        (f"{REAL} task=pairs method=dmd2", "method.negative_prompt", ""),
    ],
)
def test_a_default_holds_where_it_can_apply(overrides, key, expected):
    found = compose(overrides.split())
    for name in key.split("."):
        found = getattr(found, name)
    assert found == expected


def test_a_users_variant_with_weights_keeps_whole_footage_and_lightricks_gate():
    Path("mine/model/ltx2").mkdir(parents=True)
    Path("mine/model/ltx2/own.yaml").write_text("like: 19b")
    config = compose(["model=ltx2", "model.variant=own"], config_dir="mine")
    assert (config.data.window, config.model.cross_timestep) == ("all", "gate")


def test_a_removed_recipe_names_overrides_that_equal_it():
    with pytest.raises(UserError, match="use experiment=lora_ltx2") as error:
        compose(["experiment=ltx2_19b_lora"])
    config = compose(str(error.value).rpartition(": ")[2].split())
    assert (config.model.variant, config.adapter.rank, config.global_batch_size) == ("19b", 32, 8)


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ("method.shift=1e6", "method.shift"),
        ("validation.shift=1e-6", "validation.shift"),
        (f"{REAL} method.shift=tokens", "method.shift"),
        ("validation.shift=tokens data.buckets.sizes=[[1024,1024]]", "validation.shift"),
        ("method=dmd2 method.shift=tokens data.sizes=[[1024,1024]]", "method.shift"),
    ],
)
def test_an_absurd_shift_is_refused_in_any_bucket(overrides, key):
    with pytest.raises(UserError, match=f"^{key}=.* such as") as error:
        compose(overrides.split())
    compose([*overrides.split(), str(error.value).split()[-1]])


def test_an_absurd_shift_is_refused_at_a_size_that_the_config_does_not_name():
    config = compose(["validation.shift=tokens"])
    with pytest.raises(UserError, match=r"validation\.shift=tokens .* 32,760 tokens"):
        config.check_shifts([ClipShape(81, 480, 832, 16)])


@pytest.mark.parametrize("tokens", [4290, 14080, 32640, 130560])  # from 480p to 4K
def test_ltx2_keeps_its_makers_stretched_sigmas_at_any_size(tokens):
    config = compose(["model=ltx2", "model.variant=19b", "validation.shift=tokens"])
    mu = min(0.95 + 1.1 * (tokens - 1024) / 3072, 20)
    low, middle, high = (1 / (1 + math.exp(-mu - z)) for z in (-2.5758, 0, 3.0902))
    median = (middle - low) / (high - low)
    below = config.method.for_tokens(tokens).share((0, median))
    assert below == pytest.approx(0.9 * 0.5 + 0.1 * median, abs=0.006)
    expected = sigma_schedule(30, math.exp(mu), last=0.1)
    assert config.validation.schedule(tokens) == pytest.approx(expected, abs=1e-4)
