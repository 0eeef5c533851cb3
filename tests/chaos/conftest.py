import pytest

from tests.chaos.host import Host


@pytest.fixture(scope="module")
def host(tmp_path_factory, model_folder, hub, webhook):
    with Host(tmp_path_factory.mktemp("chaos"), model_folder("llama3"), hub, webhook) as host:
        host.boot()
        yield host
