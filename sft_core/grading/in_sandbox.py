"""What runs in the sandbox: a solution, and then its tests. It is passed there as text.

An exit status or a printed line could come from the solution. So a pass is reported by a secret,
which is written only once the tests have returned. The secret and the tests are in no variable,
where the solution could look them up, but only in a list that the interpreter is going through.
"""

import json
import linecache
import operator
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

# With these, a solution could find that list, or jump over a line of the tests.
_FORBIDDEN = frozenset({
    "gc.get_objects", "gc.get_referrers", "gc.get_referents",
    "sys.settrace", "sys.setprofile", "sys.monitoring.register_callback",
})  # fmt: skip


def _steps() -> list[Callable[[], object]]:
    job, report = json.load(sys.stdin), partial(os.write, int(sys.argv.pop()))
    module = sys.modules[job["module"]] = ModuleType(job["module"])

    def run(name: str) -> Callable[[], object]:
        return partial(exec, compile(job[name], name, "exec", dont_inherit=True), vars(module))

    quoted = len(job["tests"]), None, job["tests"].splitlines(keepends=True), "tests"
    sys.settrace = lambda _: None  # doctest calls it.
    report(b"started ")
    exec(job["imports"], {})
    tests = run("tests")
    report(b"ready ")
    return [
        partial(sys.addaudithook, partial(_forbid, _FORBIDDEN)),
        run("solution"),
        partial(setattr, module, "__name__", "__main__"),
        partial(operator.setitem, linecache.cache, "tests", quoted),  # For a traceback.
        tests,
        partial(report, job["secret"].encode()),
    ]


def _forbid(forbidden: frozenset[str], event: str, _arguments: Any) -> None:
    if event in forbidden:
        raise PermissionError(f"{event} is not allowed")


if __name__ == "__main__":
    try:
        list(map(operator.call, _steps()))
    except BaseException:
        sys.stdout.flush()
        traceback.print_exc(limit=-1, chain=False)
    finally:
        os._exit(0)  # No thread that the solution has left is waited for.
