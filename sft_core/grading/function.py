"""`grader: FILE.py:FUNCTION`: the user's own `function(solution, row)`.

It runs in child processes, so it may hang or crash. It is the user's code, and is not sandboxed.
"""

import json
import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any, Self

import numpy as np

from sft_core.base.digests import digest_of, file_digest
from sft_core.base.errors import BadInput, excerpt
from sft_core.base.redaction import redacted
from sft_core.config.settings.data import SampleSettings
from sft_core.grading.grader import Attempt, Grade, ProcessGrader, thread_for_each_core
from sft_core.host.child import Child, ChildDied
from sft_core.store import Home

# Its imports may load a model.
_SECONDS_TO_LOAD = 600


class FunctionGrader(ProcessGrader):
    kind = "function"

    def __init__(self, home: Home, section: str, settings: SampleSettings) -> None:
        super().__init__(home, section)
        file, _, self._name = settings.grader.rpartition(":")
        self._file, self._seconds = Path(file), settings.limits.seconds
        self.bank = self._digest()
        self.key = digest_of([self.bank, self._seconds])
        self._children: dict[int, Child] = {}

    def check(self) -> None:
        with thread_for_each_core() as threads:  # There, a child waits for no fork server.
            threads.submit(self._start).result().close()

    def open(self, earlier: Sequence[Path] = (), stored_only: bool = False) -> Self:
        self.callback(self._stop)
        super().open(earlier, stored_only)
        self.callback(self._stop)  # Before the threads are waited for, as well as after.
        return self

    def _content(self, attempt: Attempt) -> str:
        return json.dumps([attempt.response, attempt.problem.record])

    def _run(self, content: str) -> Grade:
        thread = threading.get_ident()
        child = self._children[thread] = self._children.get(thread) or self._start()
        child.send(f"{__name__}:_call", self._file, self._name, content)
        try:
            if child.has_answered(self._seconds):
                return child.result()
        except ChildDied:
            self._children.pop(thread).close()
            return Grade.of_fault(f"{self._name} ended its process")
        self._children.pop(thread).close()
        raise TimeoutError(f"{self._name} took over {self._seconds:g} seconds (limits.seconds)")

    def _start(self) -> Child:
        child, fault = Child(name="grader"), "it takes too long to import"
        child.send(f"{__name__}:_load", self._file, self._name)
        try:
            fault = child.result() if child.has_answered(_SECONDS_TO_LOAD) else fault
        except ChildDied:
            fault = "it ends the process that imports it"
        if fault or self._digest() != self.bank:
            child.close()
            cause = fault or "it was edited while it was grading. Retry."
            raise BadInput(f"{self._section}.grader: {self._file.name} cannot be used: {cause}")
        return child

    def _stop(self) -> None:
        for child in list(self._children.values()):
            child.close()

    def _digest(self) -> str:
        """Of the file, and of those beside it that it imports. Its place is not in it."""
        finder = ModuleFinder([str(self._file.parent)])
        try:
            finder.run_script(str(self._file))
        except (OSError, SyntaxError, ValueError) as error:
            raise BadInput(f"{self._section}.grader cannot be read: {error}") from None
        files = {name: getattr(module, "__file__") for name, module in finder.modules.items()}  # noqa: B009
        return digest_of([self._name, {n: file_digest(Path(it)) for n, it in files.items() if it}])


@cache
def _function(file: Path, name: str) -> Callable[[str, dict[str, Any]], object]:
    os.chdir(file.parent)
    sys.path.insert(0, str(file.parent))
    # Python would take the cached code of a file that was edited within a second for current.
    sys.dont_write_bytecode = True
    spec = spec_from_file_location("sft_grader", file)
    assert spec and spec.loader
    spec.loader.exec_module(sys.modules.setdefault(spec.name, module_from_spec(spec)))
    if not callable(function := getattr(sys.modules[spec.name], name, None)):
        raise LookupError(f"there is no function {name}")
    return function


def _load(file: Path, name: str) -> str:
    """What is wrong with it, if anything is."""
    try:
        _function(file, name)
    except BaseException as error:
        return _described(error)
    return ""


def _call(file: Path, name: str, content: str) -> Grade:
    solution, record = json.loads(content)
    try:
        verdict = _function(file, name)(solution, json.loads(record))
    except BaseException as error:
        return Grade.of_fault(_described(error))
    if verdict is None:
        return Grade("ungradable", note=f"{name} returned None")
    if isinstance(verdict, bool | np.bool_):
        return Grade("right" if verdict else "wrong")
    return Grade.of_fault(f"{name} returned {excerpt(verdict)}, and not True, False or None")


def _described(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if each.filename != __file__ and each.filename[0] != "<"]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    text = redacted(f"{type(error).__name__}: {error}")[:500] + place
    return text.encode(errors="replace").decode()
