from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from videodit import UserError, compose
from videodit.config.compose import composed_settings
from videodit.config.targets import CONFIG_DIR, component
from videodit.config.variants import Variants
from videodit.config.yaml_files import read_yaml
from videodit.core.shapes import Geometry
from videodit.core.spec import Spec, flatten
from videodit.methods import DMD2
from videodit.models.family import Family
from videodit.runs.settings import run_dir
from videodit.tasks import ImageToVideo


@pytest.mark.parametrize(
    "choice", [f"{path.parent.name}={path.stem}" for path in sorted(CONFIG_DIR.glob("*/*.yaml"))]
)
def test_every_shipped_choice_survives_being_saved_and_has_one_default_for_each_key(choice):
    # A precision that is built in Python is for a trained model, and so are its defaults.
    config = compose([choice, *["model.variant=t2v-1.3b"] * choice.startswith("precision=")])
    assert type(config).model_validate(config.model_dump(mode="json")) == config
    if not choice.startswith("experiment="):
        group, _, name = choice.partition("=")
        content = read_yaml(CONFIG_DIR / group / f"{name}.yaml", group)
        # A choice that builds on another one is there to change some of its values.
        changes = flatten(content, f"{group}.") if "defaults" in content else {}
        its_point = {"fp32": ["precision.compute_dtype"], "task": ["model.form"]}
        allowed = {*changes, *its_point.get(name, ()), *its_point.get(group, ())}
        assert set(unlike_python_defaults(config)) <= allowed


def unlike_python_defaults(spec, prefix=""):
    for name, field in type(spec).model_fields.items():
        if isinstance(value := getattr(spec, name), Spec):
            yield from unlike_python_defaults(value, f"{prefix}{name}.")
        elif not (field.is_required() or field.exclude or field.alias) and value != field.default:
            yield prefix + name


def test_pretrained_alone_switches_to_fine_tuning_defaults(tiny_wan):
    config = compose([f"model.pretrained={tiny_wan}", "precision=nvfp4_qat"])
    assert (config.optim.lr, config.precision.start) == (1e-5, 0)
    assert str(config.data.shape) == "81x480x832 at 16 fps"
    assert config.trainer.activation_checkpointing == "auto"
    assert compose([f"model.pretrained={tiny_wan}", "optim.lr=3e-4"]).optim.lr == 3e-4
    with pytest.raises(UserError, match=r"model\.layers comes from the pretrained model"):
        compose([f"model.pretrained={tiny_wan}", "model.layers=2"])


def test_a_config_is_frozen():
    with pytest.raises(ValidationError):
        compose().optim.lr = 1


@pytest.mark.parametrize("quote", ["", "'", '"'])
def test_patterns_need_no_quoting_for_hydra(quote):
    config = compose(
        [f"data.train={quote}a-{{000..009}}.tar, b-{{1,2}}.tar{quote}", "data.weights=[3,1]"]
    )
    assert [Path(source).name for source in config.data.train] == [
        "a-{000..009}.tar",
        "b-{1,2}.tar",
    ]


def test_a_list_of_sources_and_a_file_with_a_comma_both_work():
    Path("a, b.mp4").touch()
    assert compose(["data.train=a, b.mp4"]).data.train == (str(Path("a, b.mp4").absolute()),)
    assert len(compose(["data.train=[a.tar,b.tar]"]).data.train) == 2


@given(st.text("ab ,=:[]{}()'\"\\*é#", max_size=12))
def test_any_path_arrives_intact(text):
    assert compose([f"run.dir=/x{text}"]).run.dir == Path(f"/x{text}")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optim.lrr=1", "optim.lrr is not a setting: did you mean optim.lr?"),
        ("max_steps=1", "did you mean trainer.max_steps?"),
        ("precison=bf16", "did you mean precision?"),
        ("+optim.lrr=1", "optim.lrr is not a setting: did you mean optim.lr?"),
        ("+method.shft=1", "method.shft is not a setting: did you mean method.shift?"),
        ("precision=nvfp4", "precision=nvfp4 does not exist: use one of attn_qat, bf16, fp32,"),
        ("model.variant=huge", "nano, pretrained, t2v-1.3b"),
        ("model.variant=pretrained", "needs model.pretrained: set it"),
        ("model.pretrained=/no/such/folder", "/no/such/folder does not exist"),
        ("model._target_=no.Such", "cannot be imported"),
        ("model._target_=os.system", "not a concrete subclass of Family"),
        ("data.frames=16", "data.frames=16 does not fit Wan, which needs 4n+1: use 13 or 17"),
        ("data.height=100", "needs a multiple of 16: use 96 or 112"),
        ("data.width=8", "use 16"),
        ("data.train=", "is empty"),
        ("run.dir=https://host/run", "is not a local path"),
        ("data.buckets.frames=[6]", "in data.buckets, frames=6 does not fit Wan"),
        ("data.buckets.sizes=[[32,40]]", "in data.buckets, width=40 does not fit Wan"),
        ("data=synthetic data.train=a.mp4", "remove data.train"),
        ("data.order=random", "'one_pass', 'resampled' or 'unshuffled'"),
        ("data.train=a.tar,b.tar data.weights=[1]", "has 1 entries and data.train has 2"),
        ("data.weights=[0]", "all 0"),
        ("data.batch_size=2 data.global_batch_size=3", "use a multiple of 2"),
        ("optim.lr=fast", "optim.lr=fast should be a valid number"),
        ("optim.lr=nan", "optim.lr=nan should be a finite number"),
        ("optim.lr=1e-3,2e-3", "has several values"),
        ("trainer.max_steps=0", "trainer.max_steps=0 should be greater than 0"),
        ("trainer.max_steps=true", "trainer.max_steps=True should be"),
        ("trainer.devices=2", "strategy=single runs on one device"),
        ("precision.start=5", "precision.start=5 has no effect on a dense run"),
        ("precision=nvfp4_qat precision.start=1.5", "or a fraction below 1"),
        ("precision=nvfp4_qat precision.start=-1", "precision.start=-1 should be"),
        ("precision=nvfp4_qat precision.start=9 trainer.max_steps=9", "leaves none"),
        ("nonsense", "write key=value"),
        ("~optim.eps", "optim.eps is missing"),
        ("~model", "model"),
        ("seed=${nothing}", "nothing"),
    ],
)
def test_a_mistake_is_refused_in_one_line_with_the_fix(overrides, message):
    with pytest.raises(UserError) as error:
        compose(overrides.split())
    assert message in str(error.value)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("override", "same"),
    [
        *((o, True) for o in ["data.num_workers=7", "validation.every=3", "checkpoint.every=3"]),
        *((o, True) for o in ["logger=wandb", "precision.kernel=reference", "data.val=a.mp4"]),
        *((o, True) for o in ["trainer.activation_checkpointing=full", "data.global_batch_size=1"]),
        *((o, False) for o in ["seed=1", "optim.lr=1", "data.train=a.mp4", "data.batch_size=2"]),
        *((o, False) for o in ["precision.start=1", "trainer.max_steps=99", "method.shift=7"]),
    ],
)
def test_the_default_folder_hashes_only_what_affects_training(override, same):
    base = ["precision=nvfp4_qat"]
    assert (run_dir(compose([*base, override])) == run_dir(compose(base))) == same


@pytest.mark.parametrize("family", ["wan", "ltx2"])
def test_each_variants_grid_is_its_models_own(family):
    variants = Variants(family)
    for variant in variants.files:
        defaults = variants.defaults(variant, {})[0]
        if variant.startswith("nano") or "model.pretrained" in defaults:
            settings = composed_settings([f"model={family}", f"model.variant={variant}"])
            geometry = component(Family)(settings["model"]).geometry()
            grid = {key[5:]: value for key, value in defaults.items() if key.startswith("grid.")}
            assert replace(geometry, max_tokens_per_axis=None) == Geometry(
                latents=geometry.latents, **grid
            )


class OwnDMD2(DMD2):
    pass


class OwnImageToVideo(ImageToVideo):
    pass


@pytest.mark.parametrize(
    ("choice", "own"), [("method=dmd2", OwnDMD2), ("task=i2v", OwnImageToVideo)]
)
def test_a_subclass_takes_the_defaults_of_its_base(choice, own):
    group = choice.partition("=")[0]
    found = compose([choice, f"{group}._target_={__name__}.{own.__name__}"])
    assert type(getattr(found, group)) is own
    target = {group: {"target"}}
    assert found.model_dump(exclude=target) == compose([choice]).model_dump(exclude=target)


def test_a_misspelt_subclass_is_named_in_place_of_the_defaults_that_it_lacks():
    with pytest.raises(UserError, match=r"method: _target_=no\.Such cannot be imported"):
        compose(["method=dmd2", "method._target_=no.Such"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            "strategy=fsdp trainer.devices=2 strategy.tensor=2 roles.critic.precision=int8_qat",
            "cannot split a width",
        ),
    ],
)
def test_a_roles_own_precision_must_suit_the_strategy(overrides, message):
    with pytest.raises(UserError, match=message):
        compose(["method=dmd2", *overrides.split()])


@pytest.mark.parametrize(
    ("metric", "is_least"),
    [("val/loss/500", True), ("val/fid", True), ("perf/step_time", True), ("val/psnr", False)],
)
def test_a_metrics_name_says_whether_its_lowest_value_is_the_best(metric, is_least):
    checkpoint = compose([f"checkpoint.best={metric}"]).checkpoint
    assert checkpoint.best_is_least == is_least
