"""Arguments that several commands take."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import videodit


def add_overrides(parser: ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")


def add_config_dir(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--config-dir", metavar="DIR", help="more choices for the groups, as DIR/GROUP/NAME.yaml"
    )


def overrides_of(options: Namespace) -> list[str]:
    """Return the command's overrides, with the one that `--config-dir` stands for."""
    if not options.config_dir:
        return list(options.overrides)
    from videodit.config.overrides import config_dir_override

    return [config_dir_override(options.config_dir), *options.overrides]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text} is not a positive whole number")
    return int(text)


def add_source(parser: ArgumentParser, then: tuple[str, str, str] | None = None) -> None:
    """Add the arguments that name a saved model.

    `then` is the name, placeholder and help of an argument that comes before the overrides.
    """
    parser.add_argument(
        "source",
        metavar="MODEL",
        help="a run, a checkpoint, an export, or a pretrained model's id, folder or variant",
    )
    if then:
        parser.add_argument(then[0], metavar=then[1], help=then[2])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="changes to its config")
    parser.add_argument(
        "--no-ema", action="store_true", help="the trained weights, even if they were averaged"
    )
    add_accelerator(parser)


def add_accelerator(parser: ArgumentParser) -> None:
    parser.add_argument("--accelerator", choices=["auto", "cpu", "cuda"], default="auto")


def add_lora(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--lora",
        action="append",
        default=[],
        metavar="FILE[:SCALE[:EXPERT]][:any_base]",
        type=_adapter,
    )


def _adapter(text: str) -> dict[str, Any]:
    if Path(text).exists() or ":" not in text:
        return {"path": text}
    if text.endswith(":any_base"):
        return _adapter(text.removesuffix(":any_base")) | {"any_base": True}
    for colons in (1, 2):
        path, scale, *expert = text.rsplit(":", colons)
        with suppress(ValueError):
            return {"path": path, "scale": float(scale), "expert": expert[0] if expert else None}
    raise ArgumentTypeError(f"{text} is not a file, FILE:SCALE or FILE:SCALE:EXPERT")


def load_source(options: Namespace) -> "videodit.Model":
    """Open the model that the arguments of `add_source` name, with any `--lora` and `--offload`."""
    more = {name: getattr(options, name) for name in ("lora", "offload") if name in options}
    ema, accelerator = not options.no_ema, options.accelerator
    return videodit.load(
        options.source, options.overrides, ema=ema, accelerator=accelerator, **more
    )


def flags(options: Namespace, *names: str) -> dict[str, Any]:
    """Return the values of these flags, as keyword arguments."""
    return {name: getattr(options, name) for name in names}
