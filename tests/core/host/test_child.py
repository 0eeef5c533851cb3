import os
import re
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from sft_core.base.errors import BadInput, Crash, Failure, Transient
from sft_core.base.private_urls import concealed
from sft_core.host.child import Child, ChildDied, call_in_child, results_of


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


def do_job(work, *bodies, stall_minutes=None):
    """Each body runs in a child of its own."""
    prelude = "import logging, os, time\nfrom sft_core.host.watchdog import heartbeat\n"
    with ExitStack() as stack:
        children = [stack.enter_context(Child()) for _ in bodies]
        for child, body in zip(children, bodies, strict=True):
            child.send("builtins:exec", prelude + body, {})
        return results_of(children, stall_minutes, work)


@pytest.mark.parametrize(
    ("body", "kind", "message", "logged"),
    [
        ("{}['the key']", Crash, "KeyError: 'the key'\nThe worker's log is", "Traceback"),
        ("raise RuntimeError('no device')", Transient, "RuntimeError: no device", "Traceback"),
        ("print('last words'); os._exit(0)", Transient, "(?s)worker died.*last words", "words"),
        ("print('hung'); heartbeat(); time.sleep(99)", Transient, "no progress for 0.01", "hung"),
    ],
)
def test_a_job_fails_as_soon_as_one_child_does_and_keeps_its_log(
    tmp_path, body, kind, message, logged
):
    with pytest.raises(kind, match=message) as caught:
        do_job(tmp_path, "time.sleep(99)", body, stall_minutes=0.01)

    kept = Path(re.search(r"/\S+\.log", str(caught.value))[0])
    assert kept.is_relative_to(tmp_path) and logged in kept.read_text()


def test_a_job_that_dies_on_a_full_disk_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(Failure, match="No space is left") as caught:
        do_job(tmp_path, "raise RuntimeError('cannot write')")

    assert not isinstance(caught.value, Transient)


def test_a_jobs_progress_shows_in_its_work_folder_and_in_the_log(tmp_path, caplog):
    os.utime(tmp_path, (0, 0))
    report = "logging.getLogger('sft_core').warning('half', extra={'progress': 0.5})"
    do_job(tmp_path, f"time.sleep(0.2); heartbeat(); {report}; time.sleep(0.2)")

    assert tmp_path.stat().st_mtime > 0
    assert [(each.message, each.progress) for each in caplog.records] == [("half", 0.5)]


def test_a_child_can_open_a_url_whose_secret_only_its_parent_has_seen():
    url = "sftp://me:only-in-memory@host/model"
    hidden = concealed(url)

    assert hidden != url == call_in_child("sft_core.base.private_urls:revealed", hidden)
