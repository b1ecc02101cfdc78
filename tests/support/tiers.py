"""Parameters of one test that belong to different tiers."""

import pytest


def tiers(quick=(), ci=(), long=()):
    marks = [(quick, ()), (ci, pytest.mark.ci), (long, pytest.mark.long)]
    return [pytest.param(case, marks=mark) for cases, mark in marks for case in cases]
