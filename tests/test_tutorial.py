"""Follows docs/tutorial.md in one shell, with the real model, and checks the output that it shows.

In a `console` block, a line after `$ ` is a command and the lines below it are its output. A block
that follows "Save this as `NAME`:" or "Add this to `NAME`:" goes into that file. Other blocks are
not run.
"""

import re
import shlex
import socket
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.support.commands import BIN, User

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(
    r"(?:(Save this as|Add this to)\s`(\S+)`:\n\n)?^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE
)
# A number, date, time or id. They vary by processor, except in the output of these commands.
FIGURE = re.compile(r"[-+]?\b[0-9a-f]*\d(?:[-+.:,]?[0-9a-f])*\b")
EXACT = ("head", "sft preview", "echo")


@dataclass(frozen=True)
class Command:
    text: str
    shown: str = ""


def commands_in(page):
    commands = []
    for verb, name, language, body in BLOCK.findall((ROOT / page).read_text()):
        if name:
            redirect = ">" if verb == "Save this as" else ">>"
            commands.append(Command(f"printf %s {shlex.quote(body)} {redirect} {name}"))
        elif language == "console":
            parts = re.split(r"^\$ ", body, flags=re.MULTILINE)[1:]
            commands += [Command(*part.split("\n", 1)) for part in parts]
    return commands


def line_pattern(line, exact):
    """`…` stands for any text, and a column may have any width."""
    line = " ".join(line.split())
    pieces = [line] if exact else FIGURE.split(line)
    return "[-+.:,0-9a-f]+".join(map(re.escape, pieces)).replace("…", ".*")


def assert_shows(command, output, exact):
    """Each line that the page shows is in the output, in the same order."""
    remaining = (" ".join(line.split()) for line in output.splitlines())
    for line in command.shown.splitlines():
        if line not in ("", "…"):
            pattern = line_pattern(line, exact)
            found = any(re.fullmatch(pattern, each) for each in remaining)
            assert found, f"`{command.text}` did not print:\n{line}\nIt printed:\n{output}"


def script_for(commands, user, port):
    """Saves each command's output, and stops at the first with an unexpected exit status."""
    lines = []
    for number, (command, after) in enumerate(zip(commands, [*commands[1:], None], strict=True)):
        status = int(after.shown) if after and after.text == "echo $?" else 0
        text = command.text.replace("~/", f"{user.folder}/").replace("4200", str(port))
        text = re.sub(r"sft show \w+", "sft show $(sft runs | awk 'NR == 2 {print $1}')", text)
        lines += [
            f"{{ {text}\n}} > {user.folder}/{number}.out 2>&1",
            f"status=$?; [ $status = {status} ] || {{ echo Exit status $status; exit 1; }}",
            "(exit $status)",
        ]
    return "\n".join([*lines, "wait"])


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def user(tmp_path):
    user = User(tmp_path, COLUMNS="100", CUDA_VISIBLE_DEVICES="")
    user.environment["PATH"] = f"{BIN}:{user.environment['PATH']}"
    yield user
    for process in user.processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_the_transcript_in_the_readme_comes_from_the_tutorial():
    (transcript,) = commands_in("README.md")
    first = next(each for each in commands_in("docs/tutorial.md") if each.text == transcript.text)

    assert_shows(transcript, first.shown, exact=True)


def test_the_tutorials_commands_print_what_it_shows(user, port):
    commands = commands_in("docs/tutorial.md")
    shell = ["bash", "-c", script_for(commands, user, port)]
    done = subprocess.run(shell, cwd=ROOT, env=user.environment, capture_output=True, text=True)
    files = [user.folder / f"{number}.out" for number in range(len(commands))]
    outputs = [file.read_text() for file in files if file.exists()]

    assert done.returncode == 0, f"{commands[len(outputs) - 1].text}\n{outputs[-1]}{done.stdout}"
    for command, output in zip(commands, outputs, strict=True):
        short = output.replace(str(user.home), "~/.local/share/sft").replace(str(user.folder), "~")
        assert_shows(command, short, exact=command.text.startswith(EXACT))
        assert not re.search("Warning|Traceback", output), output
    night, refused, _, first = user.json("runs")
    assert first["reference"]["accuracy"] == pytest.approx(0.5, abs=0.05)
    assert min(first["metrics"]["accuracy"], night["metrics"]["accuracy"]) >= 0.95
    assert refused["metrics"]["accuracy"] < 0.7
    assert not user.processes("sft serve")
