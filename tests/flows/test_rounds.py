"""Rounds with tiny models, by `prefect deployment run`: a policy learns from its own right answers,
and a verifier from the policy's mistakes."""

import json
import re

import pytest

from sft_core.config.layers import merge
from tests.support.commands import QUICK, User, ran, statuses
from tests.support.guessing import PROBLEMS, guessing_model
from tests.support.rows import write_jsonl

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    user = User(folder := tmp_path_factory.mktemp("rounds"))
    write_jsonl(folder / "problems.jsonl", PROBLEMS)
    sample = {"models": "champion:policy", "samples": 6, "max_tokens": 4}
    sample |= {"system": "Guess.", "instruction": ""}
    source = {"path": "problems.jsonl", "sample": sample}
    model = {"name": str(guessing_model(folder / "base"))}
    verifier = merge(QUICK, {"model": model, "data": {"sources": {"own": source}}})
    own = {"sources": {"own": {"sample": {"keep": "right"}}}, "balance": "none"}
    brief = {"max_steps": 12, "learning_rate": 1e-3}
    policy = merge(verifier, {"data": own, "train": brief})
    server = user.serve(user.recipe("policy", **policy), user.recipe("verifier", **verifier))
    user.environment |= user.exports
    yield user
    server.terminate()
    server.wait()


def night(user, name, **overrides):
    options = ("-p", f"overrides={json.dumps(overrides)}", "--watch", "--watch-interval", 1)
    output = user.call("prefect", "deployment", "run", f"sft/{name}", *options).stdout
    return user.json("show", re.search(r"UUID: (\S+)", output)[1])


def sampled(record):
    return record["steps"][1]["figures"]["sampled"]


def right(record):
    return record["steps"][2]["figures"]["right"]


def test_two_rounds_of_a_policy_and_a_verifier_on_its_mistakes(user):
    first = night(user, "policy")
    held_out = first["gate"]["groups"]

    assert first["champion_moved"] and first["gate"]["metric"] == "pass_rate"
    assert sampled(first) == 200 * 6
    assert first["metrics"]["pass_rate"] > first["reference"]["pass_rate"] > 0.2

    verifier = night(user, "verifier")
    assert sampled(verifier) == (200 - held_out) * 6  # The gate has sampled the others.
    assert right(verifier) > right(first) and "vote_gain_low" in verifier["metrics"]
    bars = {each["key"] for each in user.of_run("artifacts", verifier["id"])}
    assert {"sampling", "grading", "samples-report"} <= bars

    second = night(user, "policy", train={"max_steps": 60, "learning_rate": 5e-3})
    assert sampled(second) == 0 and right(second) == right(verifier)
    assert second["champion_moved"] and second["gate"]["comparisons"][0]["against"] == "champion"
    assert (
        second["metrics"]["pass_rate"]
        > second["reference"]["pass_rate"]
        == first["metrics"]["pass_rate"]
    )

    user.sft("gc")
    refreshed = user.json("run", "verifier.yaml", "--until", "grade")
    assert sampled(refreshed) == (200 - held_out) * 6 and right(refreshed) > right(verifier)
    again = user.json("run", "verifier.yaml", "--until", "grade")
    assert not ran(again) and statuses(again)["sample"] == "cached"
