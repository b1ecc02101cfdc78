"""`python train.py OVERRIDES` is `videodit train OVERRIDES`."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

if __name__ == "__main__":
    if find_spec("videodit") is None:
        # After `make setup` the package is in .venv, whether or not that has been activated.
        venv = Path(__file__).absolute().with_name(".venv")
        python = venv / "bin" / "python"
        if not python.exists() or Path(sys.prefix) == venv:
            sys.exit("videodit is not installed: run `make setup` first")
        os.execv(python, [str(python), *sys.argv])

    from videodit.cli.main import main

    sys.exit(main(["train", *sys.argv[1:]]))
