"""A user's own model, method and callback, from a folder of their own."""

import ast
import re
import runpy
import shutil
import sys
from pkgutil import resolve_name

import pytest
import torch

import videodit
from tests.support.runs import QAT, ROOT, SMALL, series, train
from videodit.cli.main import main

FAMILY = """
from videodit.models.wan import Wan

class Mute(Wan):
    def velocity(self, model, latents, sigma, conditions):
        silence = {"text": 0 * conditions["text"]}
        return super().velocity(model, latents, sigma, conditions | silence)
"""


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.ci)])
def test_the_docs_method_and_callback_take_part_in_a_run(mine, ranks):
    layout = ["strategy=fsdp", "trainer.devices=2"] if ranks > 1 else []
    settings = [*SMALL, *QAT, "data.global_batch_size=2", "trainer.max_steps=2"]
    own = ["--config-dir=mine", "method=huber", "+callbacks.samples._target_=my_callback.Samples"]
    assert main(["train", *settings, *layout, *own, "method.delta=1000", "run.dir=run"]) == 0
    assert series("run", "train/samples") == {1: 2, 2: 4}
    # With a large delta it is half the squared error.
    plain = train("plain", "method.timesteps=uniform", "method.shift=1", base=settings)
    assert series("run")[1] == pytest.approx(series(plain.dir)[1] / 2, rel=1e-4)
    assert series("run", "train/mse")[1] == pytest.approx(series(plain.dir)[1], rel=1e-4)


def test_a_family_of_ones_own_trains_exports_and_samples(mine):
    (mine / "my_family.py").write_text(FAMILY)
    shutil.copytree(ROOT / "configs/hydra/model/wan", mine / "model/mute")
    choice = (ROOT / "configs/hydra/model/wan.yaml").read_text()
    choice = choice.replace("videodit.models.wan.Wan", "my_family.Mute")
    (mine / "model/mute.yaml").write_text(choice.replace("family: wan", "family: mute"))
    config = videodit.compose([*SMALL, *QAT, "model=mute", "run.dir=run"], config_dir=mine)
    model = videodit.load(videodit.train(config).dir)
    assert model.sample("one").pixels.equal(model.sample("another").pixels)
    assert not model.sample("one").pixels.equal(model.sample("one", seed=1).pixels)


def test_the_guides_task_and_number_format_train(mine):
    def first_losses(*overrides):
        settings = [*SMALL, "trainer.max_steps=2", "callbacks.export=null", *overrides]
        return list(
            series(videodit.train(videodit.compose(settings, config_dir=mine)).dir).values()
        )

    plain = first_losses()
    assert first_losses("task=faded", "task.saturation=1") == plain
    assert first_losses("task=faded")[0] < plain[0]  # the colours' latents are zeros
    int4 = first_losses("precision=int4", "precision.start=0")
    assert int4[1] != plain[1] and int4 == pytest.approx(plain, rel=0.05)


def test_the_guides_number_format_rounds_any_modules_weights_to_15_levels(mine):
    recipe, layer = runpy.run_path("mine/my_format.py")["Int4"](), torch.nn.Linear(64, 4, False)
    videodit.quant.prepare(layer, recipe)
    packed = layer.gemm.pack(layer.weight)
    assert (packed.dequantize() / packed.scale).round().abs().max() == 7
    torch.testing.assert_close(layer(torch.eye(64)).T, packed.dequantize())


def test_the_guides_variant_takes_from_like_and_when_and_yields_to_overrides(mine):
    def composed(*overrides):
        config = videodit.compose(["model.variant=nano-deep", *overrides], config_dir=mine)
        return config.model.layers, config.model.heads, config.optim.lr

    assert composed() == (6, 4, 1e-3)
    assert composed("adapter=lora") == (6, 4, 4e-3)
    assert composed("adapter=lora", "optim.lr=0.5", "model.layers=1") == (1, 4, 0.5)


def test_the_guides_script_trains_a_class_of_its_own(mine, monkeypatch):
    settings = [*SMALL, "trainer.max_steps=2", "callbacks.export=null"]
    monkeypatch.setattr(sys, "argv", ["script.py", *settings, "run.dir=run"])
    runpy.run_path("mine/script.py", run_name="__main__")
    assert series("run") == series(train("none", "data.caption_dropout=0.999", base=settings).dir)


def videodit_names(source):
    """Each as `module:name`, whether it is imported or reached through `videodit.`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}:{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (":".join(alias.name.rsplit(".", 1)) for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield f"{ast.unparse(node.value)}:{node.attr}"


def test_the_guide_and_the_examples_use_only_public_names():
    sources = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL
    )
    sources += [file.read_text() for file in ROOT.glob("examples/**/*.py")]
    used = {n for text in sources for n in videodit_names(text) if re.match(r"videodit[\w.]*:", n)}
    modules = ("videodit", "videodit.extend", "videodit.quant")
    public = {f"{module}:{name}" for module in modules for name in resolve_name(module).__all__}
    for file in ROOT.glob("configs/hydra/**/*.yaml"):
        targets = re.findall(r"_target_: ([\w.]+)\.(\w+)", file.read_text())
        public |= {":".join(target) for target in targets}
    assert "videodit.extend:TokenSplit" in used
    assert used - public == set()


def test_a_target_that_is_not_found_says_where_to_put_it():
    with pytest.raises(videodit.UserError, match="--config-dir"):
        videodit.compose(["method._target_=nowhere.Method"])
