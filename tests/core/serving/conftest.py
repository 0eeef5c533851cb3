import pytest

from tests.support.engines import children_in_process
from tests.support.verifiers import Stable, worded


@pytest.fixture
def in_process():
    with children_in_process():
        yield


@pytest.fixture
def new_stable(tmp_path, model_folder, monkeypatch, in_process):
    def build(rows=None, base=None, **settings):
        stable = Stable(tmp_path, base or model_folder(), rows or worded(20), **settings)
        monkeypatch.setenv("SFT_HOME", str(stable.home.root))
        return stable

    return build
