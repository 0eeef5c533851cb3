import os
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from sft_core.base.errors import BadInput
from sft_core.config.settings import TrainSettings
from sft_core.host import devices
from sft_core.host.devices import Node, holding_devices_as, reserved, this_host, training_nodes
from sft_core.store.home import Home
from tests.support import cuda
from tests.support.commands import wait_for


@pytest.fixture(autouse=True)
def four_gpus(tmp_path):
    with cuda.host_with(*[cuda.H100] * 4):
        yield


def take(home, **train):
    return reserved(home, [this_host(TrainSettings(**train))])


def test_runs_share_a_host_by_gpu_and_one_that_needs_more_waits_holding_none(tmp_path):
    home = Home(tmp_path)

    def all_four():
        with take(home) as [node]:
            return node.slots

    with ThreadPoolExecutor() as pool:
        with take(home, devices="1,2") as [first]:
            waiting = pool.submit(all_four)
            assert not wait([waiting], timeout=1.5).done
            with take(home, processes=2) as [second]:
                assert (first.slots, second.slots) == ((1, 2), (0, 3))
        assert waiting.result(10) == (0, 1, 2, 3)


@pytest.mark.parametrize(("processes", "blocked"), [(3, False), (4, True)])
def test_a_wait_names_its_holders_and_says_if_a_server_leaves_too_few(
    tmp_path, monkeypatch, processes, blocked
):
    home, waits = Home(tmp_path), []
    monkeypatch.setattr(devices, "log_wait", lambda *wait: waits.append(wait))

    def train():
        with take(home, processes=processes):
            pass

    with ThreadPoolExecutor() as pool:
        with (
            reserved(home, [this_host(TrainSettings(devices=[0]))], for_server=True),
            holding_devices_as("run 1a2b of mine"),
            take(home, devices=[1]),
        ):
            training = pool.submit(train)
            [(what, is_blocked)] = wait_for(lambda: list(waits))
        training.result(30)

    assert f"held by `sft serve-model` (process {os.getpid()} on " in what
    assert "and run 1a2b of mine (process" in what
    assert is_blocked == ("Stop that server" in what) == blocked
    assert waits[-1] == ("",)


@pytest.mark.parametrize(
    ("train", "message"),
    [({"devices": [7]}, "names GPU 7"), ({"devices": [0], "processes": 2}, "names only 1")],
)
def test_devices_that_are_not_there_are_named(train, message):
    with pytest.raises(BadInput, match=message):
        this_host(TrainSettings(**train))


def test_a_hostfile_is_read_as_people_save_it(tmp_path):
    (file := tmp_path / "hosts").write_bytes(
        "\ufeff# ours\r\nnode-1\tslots=2 # new\r\n\r\n me@node-2 slots=1".encode()
    )

    assert training_nodes(TrainSettings(hostfile=str(file))) == (
        Node(host="node-1", slots=(0, 1), processes=2),
        Node(host="me@node-2", slots=(0,), processes=1),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a slots=1\na slots=1", "line 2"),
        ("a", "line 1"),
        ("-oProxyCommand=x slots=1", "line 1"),
        ("# none", "names no host"),
        ("a slots=3", "train.processes is 2"),
    ],
)
def test_a_bad_hostfile_is_named(tmp_path, text, message):
    (file := tmp_path / "hosts").write_text(text)

    with pytest.raises(BadInput, match=message):
        training_nodes(TrainSettings(hostfile=str(file), processes=2))
