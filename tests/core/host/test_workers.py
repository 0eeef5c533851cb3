import os
import re
import signal
import time
from pathlib import Path

import psutil
import pytest

from sft_core.base.errors import BadInput, Crash, Transient
from sft_core.base.frozen import Frozen
from sft_core.host.workers import Worker, run_workers
from sft_core.store.home import Home
from sft_core.store.outputs import Work


def worker(body):
    program = (
        "import os, subprocess, time\n"
        "from sft_core.base import errors, frozen\nfrom sft_core.host import workers\n"
        "from sft_core.host.watchdog import heartbeat\n"
        f"def work(job): {body}\n"
        "workers.serve_job(frozen.Frozen, work)"
    )
    return Worker(["-c", program], Frozen(), {"PYTHONPATH": os.environ.get("PYTHONPATH", "")})


@pytest.mark.parametrize(
    ("body", "kind", "message"),
    [
        ("return {}['the key']", Crash, "(?s)KeyError: 'the key'.*log is"),
        ("raise RuntimeError('a peer is gone')", Transient, "RuntimeError: a peer is gone"),
        ("raise errors.BadInput('lora.rank is odd')", BadInput, "^lora.rank is odd$"),
        ("print('last words'); os._exit(0)", Transient, "(?s)The worker died.*last words"),
        (f"os.kill(os.getpid(), {signal.SIGKILL:d})", Transient, "ended with status -9"),
    ],
)
def test_a_failure_shows_the_workers_own_error(tmp_path, body, kind, message):
    with pytest.raises(kind, match=message):
        run_workers([worker(body)], tmp_path)


def test_the_log_that_a_message_names_outlasts_the_retry_and_its_success(tmp_path):
    bodies = ["print('first words'); os._exit(0)", "return {}"]
    work = Work(
        "w", "", lambda _, out: run_workers([worker(bodies.pop(0))], out.parent)[0], Frozen()
    )
    with pytest.raises(Transient) as caught:
        work.do(Home(tmp_path))
    work.do(Home(tmp_path))

    assert "first words" in Path(re.search(r"/\S+\.log", str(caught.value))[0]).read_text()


def test_a_worker_that_stalls_is_killed_with_all_that_it_started(tmp_path):
    body = "print(subprocess.Popen(['sleep', '99']).pid); heartbeat(); time.sleep(99)"
    with pytest.raises(Transient, match=r"train\.stall_minutes"):
        run_workers([worker(body)], tmp_path, stall_minutes=0.01)

    time.sleep(0.2)
    pid = int((tmp_path / "logs/attempt-1.log").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"


def test_one_that_is_slow_but_gets_on_is_left_alone(tmp_path):
    body = "return {'beats': len([heartbeat() or time.sleep(0.1) for _ in range(30)])}"

    assert run_workers([worker(body)], tmp_path, stall_minutes=0.03) == [{"beats": 30}]


def test_so_is_one_that_hashes_a_large_checkpoint(tmp_path):
    reading = "[open('/dev/zero', 'rb').read(1 << 26) and time.sleep(0.1) for _ in range(40)]"
    body = f"heartbeat(); return {{'reads': len({reading})}}"

    assert run_workers([worker(body)], tmp_path, stall_minutes=0.05) == [{"reads": 40}]
