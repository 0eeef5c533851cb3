"""`grader: tests`: runs a solution's Python code with its problem's unit tests, in a sandbox."""

import json
import re
import secrets
import sys
from pathlib import Path
from textwrap import dedent

from sft_core.base.digests import digest_of, source_version
from sft_core.base.errors import BadInput
from sft_core.config.settings.data import SampleSettings
from sft_core.data.unit_tests import SOLUTION_MODULE, parsed
from sft_core.grading.grader import Attempt, Grade, ProcessGrader
from sft_core.host.bubblewrap import packages, run_sandboxed
from sft_core.store import Home

_RUNNER = Path(__file__).with_name("in_sandbox.py")
_BLOCK = re.compile(r"(?ms)^[^`\n]*?(`{3,})[ \t]*([\w+-]*)[^\n`]*\n(.*?)(?:^[ \t]*\1|\1[ \t]*$|\Z)")
_PYTHON = ("python", "python3", "py", "")
_DEFINES = re.compile(
    r"(?m)^[ \t]*((async )?def \w+\s*\(|class \w+\s*[:(]|import \w|from \S+ import )"
)
_SHOWN_LINES = 4


class CodeGrader(ProcessGrader):
    kind = "tests"

    def __init__(self, home: Home, section: str, settings: SampleSettings) -> None:
        super().__init__(home, section)
        self._limits = settings.limits
        installed = sorted(it.name for each in packages() for it in Path(each).glob("*.dist-info"))
        sandbox = source_version(("grading/in_sandbox.py", "host/bubblewrap.py"), ())
        self.key = self.bank = digest_of([sandbox, sys.version, installed, dict(self._limits)])

    def check(self) -> None:
        if (grade := self._run(json.dumps(["one = 1", "", "assert one"]))).outcome != "right":
            raise BadInput(f"{self._section}.limits: not even `assert 1` passes: {grade.note}")

    def _content(self, attempt: Attempt) -> str | Grade:
        if (code := code_in(attempt.response)) is None:
            return Grade("no_answer", note="it has no Python code")
        return json.dumps([code, *json.loads(attempt.problem.tests)])

    def _run(self, content: str) -> Grade:
        (code, imports, source), secret = json.loads(content), secrets.token_hex()
        job = {"module": SOLUTION_MODULE, "solution": code, "imports": imports, "tests": source}
        given = json.dumps(job | {"secret": secret}).encode()
        limits = self._limits.seconds, self._limits.megabytes
        report, output, exceeded = run_sandboxed(_RUNNER.read_text(), given, *limits)
        ending = "\n".join(output.strip().splitlines()[-_SHOWN_LINES:])[-500:]
        if secret.encode() in report and not exceeded:
            return Grade("right")
        if not report and not exceeded:
            raise BadInput(
                f"{self._section}.grader: the sandbox does not start, so no code is run: {ending}\n"
                "It needs bubblewrap 0.8 or later, and the right to make namespaces."
            )
        if report == b"started ":
            return Grade.of_fault(f"the tests cannot be loaded: {ending}")
        note = f"it took over {exceeded}" if exceeded else ending
        return Grade("wrong", note=note or "it exited before its tests had ended")


def code_in(response: str) -> str | None:
    """Its blocks of Python that define something, without examples of their use. A draft that does
    not compile is left out, if another block follows it. With no block, it may be all code."""
    found = _BLOCK.findall(response)
    blocks = [dedent(code) for _, language, code in found if language.lower() in _PYTHON]
    if not found:
        return dedent(response) if _DEFINES.search(response) or _is_program(response) else None
    defining = [each for each in blocks if _DEFINES.search(each)] or blocks[:1]
    return "\n".join([*filter(parsed, defining[:-1]), *defining[-1:]]) or None


def _is_program(text: str) -> bool:
    """A word or a number is Python too."""
    return bool(parsed(dedent(text)) and re.search(r"[=(]", text))
