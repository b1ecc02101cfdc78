"""Arguments that several commands take."""

from argparse import ArgumentParser, ArgumentTypeError

from videodit.core.errors import UserError
from videodit.core.paths import location


def add_overrides(parser: ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text} is not a positive whole number")
    return int(text)


def checked_location(text: str) -> str:
    try:
        return location(text)
    except UserError as error:
        raise UserError(f"{text} {error}") from None
