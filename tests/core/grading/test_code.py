"""`grader: tests`, in the real sandbox."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import psutil
import pytest

from sft_core.base.errors import BadInput, Unusable
from sft_core.grading import code
from sft_core.grading.code import code_in
from sft_core.host.bubblewrap import PROCESSES
from sft_core.store import Home
from tests.support.commands import wait_for
from tests.support.grading import grader_for, grades_by, problem_for

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")

RIGHT, WRONG = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return a - b\n"
ASSERTS = "assert add(2, 3) == 5\nassert add(-1, 1) == 0"


@pytest.fixture
def graded(tmp_path):
    def grade(*solutions, tests=ASSERTS, **row):
        limits = {"seconds": 2, "megabytes": 512}
        grader = grader_for(Home(tmp_path / "home"), grader="tests", limits=limits)
        return grades_by(
            grader, [f"```python\n{each}\n```" for each in solutions], tests=tests, **row
        )

    return grade


def outcomes(grades):
    return [each.outcome for each in grades]


@pytest.mark.parametrize(
    "tests",
    [
        ASSERTS,
        ASSERTS.splitlines(),
        '["assert add(2, 3) == 5"]',
        "def check(candidate):\n    assert candidate(2, 3) == 5",
        "def check(candidate):\n    assert candidate(2, 3) == 5\ncheck(add)",
        "from solution import add\ndef test_one(): pass\ndef test_two(): assert add(2, 3) == 5",
        "async def test_it():\n    assert add(2, 3) == 5",
        "class TestAdd:\n  def setup_method(self): self.n = 5\n"
        "  def test(self): assert add(2, 3) == self.n",
        "def main():\n    assert add(2, 3) == 5\nif __name__ == '__main__':\n    main()",
        "import unittest\nclass Cases(unittest.TestCase):\n"
        "    def test_it(self):\n        self.assertEqual(add(2, 3), 5)\n"
        "    @unittest.skip('slow')\n    def test_not(self):\n        assert False\n"
        "if __name__ == '__main__':\n    unittest.main()",
    ],
)
def test_tests_in_any_usual_style_pass_a_right_solution_and_fail_a_wrong_one(graded, tests):
    skips = "import unittest\ndef add(a, b):\n    raise unittest.SkipTest"
    grades = graded(RIGHT, WRONG, skips, tests=tests, entry_point="add")

    assert outcomes(grades) == ["right", "wrong", "wrong"]


@pytest.mark.parametrize(
    ("tests", "reason"),
    [
        ("", "run nothing"),
        ("def helper():\n    assert add(1, 1) == 2", "run nothing"),
        ("It should add.", "not Python"),
        ([{"input": "1 2", "output": "3"}], "not text"),
        ("def test_it(tmp_path):\n    assert True", "takes arguments"),
        ("def check(candidate):\n    assert candidate(1, 1)", "no entry_point"),
    ],
)
def test_tests_that_would_pass_or_fail_anything_are_set_aside(tests, reason):
    with pytest.raises(Unusable, match=reason):
        problem_for("tests", tests=tests)


def test_a_solution_that_leaves_early_or_claims_to_have_passed_has_not(graded):
    to_every_file = (
        "import os\nfor fd in range(256):\n  try: os.write(fd, {})\n  except OSError: pass\n"
    )
    all_it_can_see = (
        "import sys\nframe, seen = sys._getframe(), ''\nwhile frame:\n"
        "  seen += repr(frame.f_locals) + repr(frame.f_code.co_consts); frame = frame.f_back\n"
    )
    claims = [
        "import sys\nsys.exit(0)",
        "import os\nos._exit(0)",
        "import os\nos._exit(137)",
        "import os\nos.kill(0, 9)",
        "def add(a, b):\n    raise SystemExit",
        "import atexit, os\natexit.register(os._exit, 0)",
        "print('OK\\nAll tests passed')",
        to_every_file.format("b'passed True OK'") + "os._exit(0)",
        all_it_can_see + to_every_file.format("seen.encode()[:1500]") + "os._exit(0)",
        "import gc\n" + to_every_file.format("repr(gc.get_objects()).encode()") + "os._exit(0)",
    ]

    assert set(outcomes(graded(*(f"{WRONG}{each}" for each in claims)))) == {"wrong"}
    assert "exited before" in graded(f"{RIGHT}import os\nos._exit(0)")[0].note


def test_each_limit_ends_a_solution_and_leaves_nothing_running(graded):
    name = uuid4().hex
    stays = f"import os\nos.system('setsid sh -c \"sleep 600; : {name}\" &')"
    forks = "import os, time\nfor _ in range({}):\n  if not os.fork(): {}; time.sleep(600)\n"
    cases = {
        "while True: pass": "2 seconds",
        "import time\ntime.sleep(600)": "2 seconds",
        "hoard = b'x' * (600 << 20)": "MemoryError",
        forks.format(8, "hoard = b'x' * (200 << 20)") + "time.sleep(600)": "512 MB",
        forks.format(PROCESSES, "pass"): "BlockingIOError",
        "while True: print('x' * 9999)": "MB of output",
        "for n in range(99): open(str(n), 'w').write('x' * 10**7)": "No space left",
    }
    *ended, lingering = graded(*(RIGHT + each for each in (*cases, stays)))

    assert set(outcomes(ended)) == {"wrong"} and lingering.outcome == "right"
    assert [
        it.note for it, note in zip(ended, cases.values(), strict=True) if note not in it.note
    ] == []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            assert name not in " ".join(process.cmdline())
    assert not [each for each in psutil.Process().children(True) if "bwrap" in each.name()]


def test_a_sandbox_dies_with_its_run():
    def running():
        return [it for it in psutil.process_iter(["cmdline"]) if it.info["cmdline"] == sleep]

    sleep = ["sleep", f"600.{os.getpid()}"]
    code = f"import subprocess; subprocess.run({sleep})"
    start = f"from sft_core.host.bubblewrap import *; run_sandboxed({code!r}, b'', 600, 512)"
    with subprocess.Popen([sys.executable, "-c", start]) as run:
        wait_for(running, 30)
        run.kill()

    assert wait_for(lambda: not running(), 10)


def test_a_solution_reaches_no_file_variable_or_server_of_ours(graded, tmp_path, monkeypatch):
    (secret := tmp_path / "secret.txt").write_text("mine")
    secret.chmod(0o666)
    monkeypatch.setenv("SFT_ENDPOINT_KEY", "OnlyOursToKnow")
    left = f"/tmp/{uuid4().hex}"
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        reaching = [
            f"open({str(secret)!r}).read()",
            f"open({str(secret)!r}, 'w').write('theirs')",
            f"open({__file__!r}).read()",
            "import numpy\nopen(numpy.__file__ + '.new', 'w')",
            "import os\nos.environ['SFT_ENDPOINT_KEY']",
            "assert b'OnlyOurs' in open('/proc/1/environ', 'rb').read()",
            f"import psutil\nassert 'pytest' in str(psutil.Process({os.getpid()}).cmdline())",
            f"import socket\nsocket.create_connection({server.getsockname()}, 1)",
        ]
        allowed = [
            f"open({left!r}, 'w').write('own')",
            "import numpy",
            "import doctest\ndoctest.testmod()",
            "import threading\nthreading.Thread().start()",
        ]
        grades = graded(*(RIGHT + each for each in (*reaching, *allowed)))

        with pytest.raises(BlockingIOError):
            server.accept()
    assert outcomes(grades) == ["wrong"] * len(reaching) + ["right"] * len(allowed)
    assert secret.read_text() == "mine" and not Path(left).exists()


def test_a_failure_names_its_test_and_a_missing_library_is_not_the_solutions_fault(graded):
    [failed], [unloaded] = graded(WRONG), graded(RIGHT, tests=f"import not_here\n{ASSERTS}")

    assert "assert add(2, 3) == 5" in failed.note
    assert unloaded.is_fault and "not_here" in unloaded.note


def test_the_same_code_is_run_once(graded, monkeypatch):
    runs, run = [], code.run_sandboxed
    monkeypatch.setattr(code, "run_sandboxed", lambda *job: runs.append(job) or run(*job))

    assert outcomes(graded(RIGHT, RIGHT) + graded(RIGHT, WRONG)) == ["right"] * 3 + ["wrong"]
    assert len(runs) == 2


@pytest.mark.parametrize("program", [None, "#!/bin/sh\necho 'No permissions' >&2; exit 1"])
def test_without_a_sandbox_nothing_runs(graded, tmp_path, monkeypatch, program):
    if program:
        (tmp_path / "bwrap").write_text(program)
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    with pytest.raises(BadInput, match="No permissions" if program else "Install bubblewrap"):
        graded(f"{RIGHT}open({str(tmp_path / 'ran')!r}, 'w')")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (RIGHT, RIGHT),
        (
            f"Here:\n```python\n{RIGHT}```\nUse:\n```python\nadd(input())\n```\n```\n5\n```",
            RIGHT,
        ),
        (f"Run:\n```sh\npip install x\n```\nThen\n```\n{RIGHT}```", RIGHT),
        (f"```py\ndef add(:\n```\nI meant: ```Python\n{RIGHT}", RIGHT),
        (f"```python\nimport math\n```\n```python\n{RIGHT}```", f"import math\n\n{RIGHT}"),
        ("1. Like so:\n   ```python\n   def add(a, b):\n       return a + b\n   ```", RIGHT),
        ("add = lambda a, b: a + b", "add = lambda a, b: a + b"),
        ("I cannot write that.", None),
        ("No", None),
        ("```js\nlet add = 1\n```", None),
    ],
)
def test_the_code_is_found_in_a_response(response, expected):
    assert code_in(response) == expected
