"""When a command starts a fork server, and what it leaves behind."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest

from sft_core.base.frozen import Frozen
from sft_core.host import fork_server
from sft_core.pipeline.preloading import preloading_for_scoring
from sft_core.store import Home, Work
from tests.support.verifiers import Stable, worded

USERS_PROGRAM = """
import json, sys, psutil, sft

row = {"question": "Which?", "solution": "good"}
with sft.load(sys.argv[1]) as verifier:
    left = [each.cmdline() for each in psutil.Process().children(recursive=True)]
    child = verifier._service._replicas.members[0].started()
    child.send("os:getenv", "SFT_FORKED")
    is_fork = child.result() == "1"
    child.send("os:getpid")
    replica = psutil.Process(child.result())
    before = verifier.predict([row])
    replica.kill()
    after = verifier.predict([row])
print(json.dumps([left, is_fork, before == after, "torch" in sys.modules]))
"""


def test_scoring_starts_a_fork_server_only_for_work_that_is_not_cached(tmp_path, monkeypatch):
    starts, home = [], Home(tmp_path)
    cached, new = (Work("step", version, lambda *_: {}, Frozen()) for version in "12")
    cached.do(home)
    monkeypatch.setattr(fork_server.ForkServer, "start", lambda server: starts.append(server))
    token = fork_server._current.set(None)
    with preloading_for_scoring(home, partial(Work.do, home=home)) as do:
        assert do(cached).cached and not starts
        assert not do(new).cached and len(starts) == 1
    fork_server._current.reset(token)


@pytest.mark.slow
def test_a_loaded_model_is_a_fork_that_keeps_no_server_and_restarts_without_one(
    tmp_path, model_folder
):
    (stable := Stable(tmp_path, model_folder(), worded(8))).promote()
    command = [sys.executable, "-c", USERS_PROGRAM, stable.file]
    said = subprocess.check_output(command, env=os.environ | {"SFT_HOME": str(stable.home.root)})

    assert json.loads(said) == [[], True, True, False]
