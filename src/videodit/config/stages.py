"""Turning a `videodit distill` recipe and the user's overrides into each stage's overrides."""

from collections.abc import Sequence
from pathlib import Path

from videodit.config.overrides import key_of
from videodit.config.shipped import CONFIG_DIR
from videodit.config.yaml_files import read_yaml, yaml_files
from videodit.core.errors import UserError

RECIPES = CONFIG_DIR.with_name("distill")
TEACHER, FINETUNE, DMD2 = STAGES = ("teacher", "finetune", "dmd2")
_ALL = "all"
_DISPLACES = {
    "strategy": ("strategy.",),
    "data": ("data.demo_clips",),
    "data.train": ("data.demo_clips",),
}


def stage_overrides(recipe: str, overrides: Sequence[str]) -> dict[str, list[str]]:
    """Return each training stage's overrides, in order, without those that link the stages.

    `STAGE.KEY=VALUE` is for that stage alone. The teacher stage makes a dense base model, so it is
    left out if the user names one.
    """
    lists = _read(recipe)
    given: dict[str, list[str]] = {name: [] for name in (_ALL, *STAGES)}
    for text in overrides:
        stage, _, rest = text.lstrip("+~").partition(".")
        is_own = stage in STAGES and "=" not in stage
        signs = text[: len(text) - len(text.lstrip("+~"))]
        given[stage if is_own else _ALL].append(signs + rest if is_own else text)

    has_base = any(key_of(text) in ("init_from", "model.pretrained") for text in given[_ALL])
    stages = [stage for stage in STAGES if stage != TEACHER or (stage in lists and not has_base)]
    if given[TEACHER] and TEACHER not in stages:
        raise UserError(
            f"teacher.{given[TEACHER][0]} has no effect, since no teacher is trained: for the "
            "teacher of DMD2, use dmd2.roles.teacher"
        )
    for text in given[_ALL]:
        if key_of(text) in ("method", "resume"):
            raise UserError(f"{text} cannot hold for every stage: give it as STAGE.{text}")

    def shared(stage: str) -> list[str]:
        """Return the user's overrides for all stages, less those that this stage cannot take.

        The teacher stays dense and has no adapter, and only DMD2 has roles.
        """
        others = {TEACHER: ("precision", "adapter", "roles"), FINETUNE: ("roles",), DMD2: ()}[stage]
        return [
            text
            for text in given[_ALL]
            if key_of(text).partition(".")[0] not in others
            or key_of(text) == "precision.compute_dtype"
        ]

    return {
        stage: _last_wins(
            [*lists.get(_ALL, []), *lists.get(stage, [])], shared(stage) + given[stage]
        )
        for stage in stages
    }


def _last_wins(recipe: list[str], given: list[str]) -> list[str]:
    """Return one override for each key, the user's ahead of the recipe's.

    Some of the user's also drop those of the recipe's that they would clash with.
    """
    clashing = tuple(start for text in given for start in _DISPLACES.get(key_of(text), ()))
    kept = [text for text in recipe if not text.startswith(clashing)]
    return list({key_of(text): text for text in [*kept, *given]}.values())


def _read(recipe: str) -> dict[str, list[str]]:
    """Return a recipe's overrides by stage, after those of the recipe that it is `like`."""
    shipped = yaml_files(RECIPES)
    if not (file := shipped.get(recipe, Path(recipe))).is_file():
        raise UserError(f"--recipe {recipe} does not exist: use {', '.join(shipped)}, or a file")
    stored = {name: value for name, value in read_yaml(file).items() if value is not None}
    like = stored.pop("like", None)
    for name, texts in stored.items():
        if name not in (_ALL, *STAGES) or not isinstance(texts, list):
            raise UserError(f"{file} should hold lists of KEY=VALUE under all, {', '.join(STAGES)}")
        if wrong := [text for text in texts if not isinstance(text, str)]:
            raise UserError(
                f"{file} has {wrong[0]} under {name}: write it as KEY=VALUE, and in 'quotes' if "
                "the value has a colon"
            )
    if like is not None and str(like) not in shipped:
        raise UserError(f"{file} is like {like}, which does not exist: use {', '.join(shipped)}")
    under = _read(like) if like else {}
    return {name: under.get(name, []) + stored.get(name, []) for name in under | stored}
