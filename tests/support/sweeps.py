"""A sweep runs a few of its cases in `make test`, and the rest in `make test-slow`."""

import pytest


def sweep(cases, *, quick):
    assert all(case in cases for case in quick)
    return [pytest.param(case, marks=[] if case in quick else pytest.mark.slow) for case in cases]
