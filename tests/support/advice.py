"""Running the command that a refusal prints."""

import shlex

from videodit.cli.main import main


def run_advised(error, heading):
    """Run the command on the line after the one with `heading`, and return its words."""
    lines = str(error).splitlines()
    (number,) = [n for n, line in enumerate(lines) if heading in line]
    program, *words = shlex.split(lines[number + 1])
    assert program == "videodit"
    assert main(words) == 0
    return words
