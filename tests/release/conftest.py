import pytest

from tests.support.solvers import Solvers


@pytest.fixture(scope="module")
def endpoint():
    """In place of the server that wrote a release's samples. None is to be made again."""
    with Solvers() as server:
        yield server
    assert not server.asked
