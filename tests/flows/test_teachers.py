"""A real server, `transformers serve`, as a teacher and as a judge."""

import json
import subprocess
from pathlib import Path

import httpx
import pytest

from sft_core.host.processes import free_port
from tests.support.commands import BIN, User, ran, wait_for
from tests.support.rows import write_jsonl
from tests.support.tokenizers import SMOL

pytestmark = pytest.mark.slow

CAPITALS = {"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Japan": "Tokyo"}
CAPITALS |= {"Peru": "Lima", "Kenya": "Nairobi", "Egypt": "Cairo", "Cuba": "Havana"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """`asked` counts the requests in its own log."""
    port, log = free_port(), tmp_path_factory.mktemp("server") / "log"
    command = [BIN / "transformers", "serve", SMOL, "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as file:
        options = ["--device", "cpu", "--dtype", "float32", "--log-level", "info"]
        process = subprocess.Popen([*command, *options], stdout=file, stderr=file)
    process.url = f"http://127.0.0.1:{port}/v1"
    process.asked = lambda: log.read_text().count("POST /v1/chat/completions")

    def is_up():
        assert process.poll() is None, log.read_text()
        try:
            return httpx.get(f"http://127.0.0.1:{port}/health").is_success
        except httpx.TransportError:
            return False

    try:
        wait_for(is_up)
        yield process
    finally:
        process.kill()
        process.wait()


def solutions_of(record):
    folder = Path(next(each for each in record["steps"] if each["name"] == "grade")["output"])
    files = (folder / name for name in ("solutions.jsonl", "unused.jsonl"))
    return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]


def test_prompts_are_distilled_and_the_second_night_sends_nothing(server, tmp_path, model_folder):
    user, greeting = User(tmp_path), [{"role": "user", "content": "Hi"}]
    greeting.append({"role": "assistant", "content": "Hello!"})
    asking = [{"role": "user", "content": f"What is the capital of {it}?"} for it in CAPITALS]
    prompts = [{"messages": [*greeting * (n % 2), turn]} for n, turn in enumerate(asking)]
    write_jsonl(tmp_path / "prompts.jsonl", prompts)
    sample = {"models": SMOL, "endpoint": server.url, "api": "chat", "grader": "none"}
    sample |= {"samples": 1, "temperature": 0, "max_tokens": 40, "stop": ["."]}
    data = {"path": "prompts.jsonl", "sample": sample, "holdout": 0.7, "train_on": "response"}
    model = {"name": str(model_folder()), "dtype": "float32"}
    recipe = user.recipe("student", extends="chat", model=model, data=data, train={"max_steps": 2})
    before, planned = server.asked(), user.json("plan", recipe)["requests"]
    first = user.json("run", recipe, "--until", "train")

    assert planned == server.asked() - before == len(prompts) and "train" in ran(first)
    assert "Paris" in next(
        it["solution"] for it in solutions_of(first) if "France" in it["question"]
    )
    assert not ran(user.json("run", recipe, "--until", "train"))
    assert server.asked() - before == len(prompts)


def test_a_judge_grades_and_the_second_night_sends_nothing(server, tmp_path, model_folder):
    user = User(tmp_path)
    problems = [
        {"question": f"What is the capital of {n}?", "answer": it} for n, it in CAPITALS.items()
    ]
    write_jsonl(tmp_path / "problems.jsonl", problems)
    judge = {"endpoint": server.url, "model": SMOL, "max_tokens": 60}
    sample = {"models": SMOL, "endpoint": server.url, "api": "chat", "samples": 1, "keep": "all"}
    sample |= {"temperature": 0, "max_tokens": 40, "stop": ["."], "grader": "judge", "judge": judge}
    model = {"name": str(model_folder()), "dtype": "float32"}
    recipe = user.recipe("judged", model=model, data={"path": "problems.jsonl", "sample": sample})
    before = server.asked()
    solutions = solutions_of(user.json("run", recipe, "--until", "grade"))
    sent = server.asked() - before

    assert sent == 2 * len(problems) and all(each["grader_note"] for each in solutions)
    assert {each["outcome"] for each in solutions} & {"right", "wrong"}
    assert not ran(user.json("run", recipe, "--until", "grade"))
    user.json("run", recipe, "--until", "grade", "--set", "data.sample.keep=right")
    assert server.asked() - before == sent
