"""One launched process serves all the tests that need no flags."""

import pytest

from harness.launched import Launched


@pytest.fixture(scope="package")
def launched(tmp_path_factory):
    with Launched(tmp_path_factory.mktemp("launched")) as launch:
        yield launch
