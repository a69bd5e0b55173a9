import tempfile

import pytest

from tests.support.offloading import DISK


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir=DISK) as path:
        yield path
