"""Forked workers are as separate, and die as surely, as those that start afresh."""

import os
import subprocess
import sys

import psutil
import pytest

from sft_core.base.errors import Transient
from sft_core.base.frozen import Frozen
from sft_core.host import fork_server
from sft_core.host.child import call_in_child
from sft_core.host.fork_server import ForkServer, forking_from
from sft_core.host.workers import Worker, run_workers
from tests.support.commands import wait_for

SERVING = """
import os, sys, time
from sft_core.host.watchdog import heartbeat
from sft_core.host.workers import Frozen, serve_job
serve_job(Frozen, lambda _: {})
"""


@pytest.fixture
def server(request):
    """Of its own, whatever server the other tests share. Nothing else imports `colorsys`."""
    modules = getattr(request, "param", ["colorsys", "sft_core.host.workers"])
    token = fork_server._current.set(None)
    with forking_from(ForkServer(modules, {})) as server:
        yield server
    fork_server._current.reset(token)


def result_of(expression, folder, **environment):
    worker = Worker(["-c", SERVING.format(expression)], Frozen(), environment)
    return run_workers([worker], folder)[0]


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"


def test_a_worker_has_the_imports_and_its_own_variables_and_folder(server, tmp_path):
    look = "['colorsys' in sys.modules, os.environ.get('OURS'), os.getcwd()]"

    assert result_of(look, tmp_path, OURS="1") == [True, "1", str(tmp_path / "worker-0")]
    assert result_of(look, tmp_path)[:2] == [True, None]
    assert call_in_child("os:getenv", "SFT_FORKED") == "1"


def test_another_process_can_borrow_the_server_and_leaves_it_running(server, tmp_path):
    requests = server.start().fileno()
    script = f"""
from sft_core.host.child import call_in_child
from sft_core.host.fork_server import ForkServer, forking_from
with forking_from(ForkServer.borrowed({requests})):
    assert call_in_child("builtins:eval", "'colorsys' in __import__('sys').modules")
"""
    subprocess.run([sys.executable, "-c", script], pass_fds=[requests], check=True)

    assert result_of("'colorsys' in sys.modules", tmp_path)


def test_a_dead_worker_takes_nothing_with_it_and_its_log_is_kept(server, tmp_path):
    with pytest.raises(Transient, match=r"(?s)The worker died.*last words.*status -9"):
        result_of("[print('last words'), os.kill(os.getpid(), 9)]", tmp_path)

    assert result_of("'colorsys' in sys.modules", tmp_path)


def test_a_worker_is_gone_when_its_step_ends_even_if_it_was_stopped(server, tmp_path):
    pid = tmp_path / "pid"
    body = (
        f"[open({str(pid)!r}, 'w').write(str(os.getpid())), heartbeat(), os.kill(os.getpid(), 19)]"
    )
    with pytest.raises(Transient, match="no progress"):
        run_workers([Worker(["-c", SERVING.format(body)], Frozen(), {})], tmp_path, 0.01)

    assert not psutil.pid_exists(int(pid.read_text()))


def test_what_is_registered_to_run_at_exit_runs(server, tmp_path):
    result_of("bool(__import__('atexit').register(open, 'sent', 'w'))", tmp_path)

    assert (tmp_path / "worker-0" / "sent").exists()


def test_a_worker_outlives_the_server_and_later_ones_start_afresh(server, tmp_path):
    kill = "__import__('psutil').Process().parent().parent().kill()"

    assert result_of(f"[{kill}, time.sleep(0.3), 'done'][-1]", tmp_path) == "done"
    assert result_of("'colorsys' in sys.modules", tmp_path) is False


@pytest.mark.parametrize("server", [["colorsys", "no_such_module"]], indirect=True)
def test_and_so_they_do_if_an_import_fails(server, tmp_path):
    assert result_of("'colorsys' in sys.modules", tmp_path) is False


@pytest.mark.parametrize(("status", "is_fork"), [(3, True), (0, False)])
def test_nothing_is_forked_once_an_import_has_started_cuda(tmp_path, monkeypatch, status, is_fork):
    """cuDeviceGetCount returns CUDA_ERROR_NOT_INITIALIZED, which is 3, until cuInit is called."""
    driver = tmp_path / "libcuda.so.1"
    source = f"int cuDeviceGetCount(int *count) {{ return {status}; }}".encode()
    build = ["cc", "-shared", "-xc", "-", f"-Wl,-soname,{driver.name}", "-o", driver]
    subprocess.run(build, input=source, check=True)
    (tmp_path / "eager.py").write_text(f"import ctypes; ctypes.CDLL({str(driver)!r})")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}")
    token = fork_server._current.set(None)
    with forking_from(ForkServer(["eager"], {})):
        assert result_of("'eager' in sys.modules", tmp_path) is is_fork
    fork_server._current.reset(token)


def test_killing_the_run_leaves_neither_server_nor_worker(tmp_path):
    script = """
from pathlib import Path
from sft_core.host.fork_server import *
with forking_from(ForkServer([], {})):
    with guarded_python(["-c", "import time; print('up'); time.sleep(99)"], {}, Path("log")):
        input()
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, cwd=tmp_path
    ) as run:
        wait_for(lambda: (tmp_path / "log").exists() and (tmp_path / "log").read_text())
        family = psutil.Process(run.pid).children(recursive=True)
        run.kill()

    assert len(family) == 4  # The server and the worker, and a guard for each.
    wait_for(lambda: all(is_gone(each.pid) for each in family), 10)
