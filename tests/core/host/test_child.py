import pytest

from sft_core.base.errors import BadInput
from sft_core.host.child import Child, ChildDied


def call(child, function, *arguments, stall_minutes=None):
    child.send(function, *arguments)
    return child.result(stall_minutes)


def test_a_child_outlives_a_failure_and_takes_no_rank_from_its_parent(monkeypatch, caplog):
    monkeypatch.setenv("WORLD_SIZE", "8")
    with Child({"OURS": "1"}) as child:
        with pytest.raises(BadInput, match="not UTF-8"):
            call(child, "sft_core.base.locations:check_name", "\udcff")
        call(child, "sft_core.host.child:log.warning", "100%")

        assert [call(child, "os:getenv", name) for name in ("WORLD_SIZE", "OURS")] == [None, "1"]
        assert caplog.messages == ["100%"]
        with pytest.raises(ChildDied, match="ZeroDivisionError"):
            call(child, "operator:truediv", 1, 0)


def test_a_child_has_stalled_only_if_its_heart_stops():
    beating = (
        "import time; from sft_core.host.watchdog import heartbeat\n"
        "for _ in range(100): heartbeat(); time.sleep(0.02)"
    )
    with Child() as child:
        call(child, "os:getpid")
        call(child, "builtins:exec", beating, {}, stall_minutes=0.01)
        with pytest.raises(ChildDied, match="no progress"):
            call(child, "time:sleep", 60, stall_minutes=0.01)
