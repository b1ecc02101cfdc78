"""`python -m videodit` is the `videodit` command, which lets torchrun start it."""

import sys

from videodit.cli.main import main

sys.exit(main())
