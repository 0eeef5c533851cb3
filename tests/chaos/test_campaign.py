"""`make chaos`. After each fault the night ends at the weights of an undisturbed one, with one
commit on the Hub and no process left. SFT_CHAOS_SEED draws other moments."""

import os
from random import Random

import pytest

from sft_core.config.steps import STEPS
from tests.chaos import faults
from tests.support.commands import wait_for
from tests.support.hub import TOKEN
from tests.support.rows import graded, write_jsonl
from tests.support.webhook import SECRET

EVERY_STEP = (*STEPS, "loop")
ON_THE_HUB = (
    *("commit 429", "commit 500", "commit lost", "commit dropped", "create 503"),
    *("preupload 502", "blob dropped", "batch 429", "tag 500", "tag lost"),
)
CAMPAIGN = {
    "kill a rank": (faults.kill("worker"), ("train", "loop", "loop", "validate", "publish")),
    "kill the launcher": (faults.kill("launcher"), ("train", "loop")),
    "kill the fork server": (faults.kill("fork server"), ("tokenize", "train")),
    "kill the flow": (faults.kill("flow"), EVERY_STEP),
    "kill the server": (faults.kill("server"), EVERY_STEP),
    "kill the runner": (faults.kill("runner"), ("loop",)),
    "reboot": (faults.reboot, ("loop", "publish")),
    "stall": (faults.stall, ("loop",)),
    "cut a checkpoint": (faults.cut_checkpoint, ("loop", "loop")),
    "damage an output": (faults.damage_output, STEPS[:6]),
    "delete the database": (faults.delete_database, ("template", "loop", "publish")),
    "fill the disk": (faults.fill_disk, ("tokenize", "loop", "validate", "publish")),
    "the Hub": (faults.hub_fault, ON_THE_HUB),
}


def cases():
    for kind, (fault, places) in CAMPAIGN.items():
        for number, place in enumerate(places):
            name = f"{kind}, {place}, {number}"
            yield pytest.param(name, fault, place, id=name)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "fault", "place"), list(cases()))
def test_a_fault_costs_only_time(host, name, fault, place):
    fault(host, place, Random(name + os.environ.get("SFT_CHAOS_SEED", "")))
    record = host.finish(retry=fault is faults.fill_disk)

    host.assert_unharmed(record)
    if place == "loop":
        assert record.steps[STEPS.index("train")].figures["resumed_from"]
    if fault is faults.damage_output:
        assert record.steps[STEPS.index(place)].status == "ran"
    if fault is faults.hub_fault:
        assert not host.hub.faults[place.split()[0]]


@pytest.mark.slow
def test_a_crash_is_shown_and_told_and_data_that_arrives_since_restarts_nothing(host):
    original = host.data.read_bytes()
    faults.kill("flow")(host, "loop", Random(0))
    write_jsonl(host.data, graded(4100))
    try:
        wait_for(lambda: host.user.state_of(host.id) == "Crashed", 30)
        record = host.finish()
    finally:
        host.data.write_bytes(original)

    host.assert_unharmed(record)
    assert record.id == host.id and record.steps[STEPS.index("train")].figures["resumed_from"]
    assert host.webhook.outcomes(host.id) == ["crashed", "promoted"]


@pytest.mark.slow
def test_cancelling_in_the_ui_leaves_no_process_and_is_not_resumed(host):
    host.start("train")
    host.process("worker")
    host.user.set_state(host.id, "CANCELLING")
    wait_for(lambda: host.user.state_of(host.id) == "Cancelled" and host.record.ended, 90)

    host.assert_no_process_is_left()
    assert (host.record.outcome, host.record.resumable_by) == ("cancelled", None)
    assert wait_for(lambda: host.webhook.outcomes(host.id)) == ["cancelled"]
    host.start()
    host.assert_unharmed(host.finish())


@pytest.mark.slow
def test_neither_the_token_nor_the_webhook_is_in_any_file_or_command(host):
    host.start()
    host.hub.faults["commit"], host.webhook.faults["post"] = [401], [404]
    wait_for(lambda: "did not take the message" in host.user.log.read_text(), 120)
    host.finish(retry=True)
    files = [each for each in host.user.folder.rglob("*") if each.is_file()]

    assert {"prefect.db", "serve.log", "record.json", "report.html"} <= {f.name for f in files}
    assert any("training.node" in command for command in host.commands)
    for secret in (TOKEN, SECRET):
        assert not [file for file in files if secret.encode() in file.read_bytes()]
        assert not [command for command in host.commands if secret in command]
