"""A night that is an increment, and one whose increment is refused and that then trains in full.
After each fault it ends at the weights of an undisturbed one."""

import os
from random import Random

import pytest

from tests.chaos import faults
from tests.chaos.host import Host
from tests.support.commands import wait_for
from tests.support.rows import graded, look_alikes, write_jsonl

pytestmark = pytest.mark.slow


def booted(added, folders, model_folder, hub, webhook, **train):
    settings = {"train": train | {"incremental": True}, "validation": {"max_rows": 500}}
    with Host(folders.mktemp("chaos"), model_folder("llama3"), hub, webhook, **settings) as host:
        host.boot()
        host.keep_champion()
        write_jsonl(host.data, graded(4000) + added)
        host.run_in_peace()
        yield host


@pytest.fixture(scope="module")
def adding(tmp_path_factory, model_folder, hub, webhook):
    yield from booted(graded(850, 5000), tmp_path_factory, model_folder, hub, webhook)


@pytest.fixture(scope="module")
def falling_back(tmp_path_factory, model_folder, hub, webhook):
    added = look_alikes(1500, 5000)
    yield from booted(added, tmp_path_factory, model_folder, hub, webhook, replay=0)


@pytest.mark.parametrize(
    ("fault", "place"),
    [
        pytest.param(faults.kill("worker"), "loop", id="kill a rank"),
        pytest.param(faults.kill("flow"), "loop", id="kill the flow"),
        pytest.param(faults.kill("flow"), "validate", id="kill the flow in validate"),
        pytest.param(faults.cut_checkpoint, "loop", id="cut a checkpoint"),
        pytest.param(faults.damage_output, "start", id="damage its copy of the champion"),
    ],
)
def test_a_fault_costs_an_increment_only_time(adding, fault, place, request):
    fault(adding, place, Random(request.node.name + os.environ.get("SFT_CHAOS_SEED", "")))
    record = adding.finish()

    adding.assert_unharmed(record)
    assert record.training["mode"] == "incremental" and not record.refused_increment
    assert record.training["resumed_from"] or place != "loop"


@pytest.mark.parametrize(
    ("victim", "moment"),
    [("flow", "refusal"), ("worker", "loop"), ("flow", "loop"), ("flow", "validate")],
)
def test_a_fault_costs_its_fallback_only_time(falling_back, victim, moment):
    (host := falling_back).start("train", "validate")
    wait_for(lambda: host.record and host.record.refused_increment, every=0.01)
    if moment == "loop":
        host.wait_for_checkpoint(30)
    if moment == "validate":
        host.wait_for_step("validate")
    host.process(victim).kill()
    record = host.finish()

    host.assert_unharmed(record)
    assert record.training["mode"] == "full" and record.gate.tries == 2
    assert record.refused_increment.gate == host.undisturbed.refused_increment.gate
    assert record.training["resumed_from"] or moment != "loop"
