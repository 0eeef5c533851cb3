"""Installed afresh and away from the checkout, in a folder that has its own tasks.py and flows/."""

import re
import shutil
import subprocess
import sys

import pytest

from sft_core.config.steps import STEPS
from tests.support.commands import User, ran
from tests.support.pipeline import ROOT
from tests.support.rows import graded, write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


@pytest.fixture
def source(tmp_path):
    """A repository of the files that git would track."""
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).exists():
            shutil.copy(ROOT / name, tmp_path / "source" / name)
    commit = "git init -q && git add . && git -c user.name=test -c user.email= commit -qm Test"
    subprocess.run(commit, shell=True, cwd=tmp_path / "source", check=True)
    return tmp_path / "source"


@pytest.fixture
def user(tmp_path):
    (folder := tmp_path / "project").mkdir()
    user = User(folder)
    user.environment.pop("PYTHONPATH", None)
    (folder / "flows").mkdir()
    for name in ("tasks.py", "flows/__init__.py"):
        (folder / name).write_text("raise SystemExit('a file of the user')")
    subprocess.run([sys.executable, "-m", "venv", folder / ".venv"], check=True)
    user.bin = folder / ".venv/bin"
    user.install = lambda what: user.call("pip", "install", "-c", ROOT / "constraints.txt", what)
    user.install("torch")
    yield user
    for process in user.processes("sft serve"):
        process.terminate()
    shutil.rmtree(folder / ".venv")


def test_from_a_wheel_the_commands_in_the_readme_work(user, source):
    user.call("pip", "wheel", "--no-deps", source)
    shutil.rmtree(source)
    user.install(next(user.folder.glob("sft-*.whl")))
    write_jsonl(user.folder / "mine.jsonl", graded(400))
    write_jsonl(user.folder / "new.jsonl", [{"question": "Which?", "solution": "It is good"}])
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    script = "".join(block for block in blocks if not block.startswith("make"))
    with (log := user.folder / "terminal.log").open("w") as file:
        done = subprocess.run(
            ["bash", "-ec", script], cwd=user.folder, env=user.environment, stdout=file, stderr=file
        )

    assert done.returncode == 0, log.read_text()
    assert '"verdict": "Yes"' in log.read_text()
    assert not re.search("Warning|Traceback", log.read_text())
    assert [each.outcome for each in user.records()] == ["unchanged", "promoted"]


def test_from_a_git_url_a_served_deployment_trains(user, source):
    user.install(f"git+{source.as_uri()}")
    shutil.rmtree(source)
    write_jsonl(user.folder / "mine.jsonl", graded(400))
    user.serve("--demo")
    user.environment |= user.exports
    short = 'overrides={"train": {"max_steps": 3}, "validation": {"max_rows": 20}}'
    run = ("deployment", "run", "sft/cot-verify", "-p", "data=mine.jsonl", "-p", short, "--watch")
    user.call("prefect", *run)

    assert ran(user.json("runs")[0]) == list(STEPS[:6])
