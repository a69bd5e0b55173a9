"""Which cases of a matrix `make test` runs. The others are marked `slow`, and left to `make test-all`."""

import pytest


def cases(names, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]
