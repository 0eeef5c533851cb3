"""The flow, the register and the declarations agree, and a new step needs nothing else."""

import json
import re
from contextlib import nullcontext
from textwrap import dedent

import pytest

from flows import pipeline
from sft_core.config.steps import ALL_STEPS, STEPS
from sft_core.pipeline.step import built_in_step
from tests.support.commands import User, copy_of_source
from tests.support.pipeline import ROOT
from tests.support.rows import graded, write_jsonl


class Named(str):
    falls_back = False


class Listener:
    """In place of a run. Each step's result is its name."""

    calls = []
    state, recorded = None, nullcontext

    def __init__(self, *_):
        pass

    def perform(self, step, *arguments):
        self.calls.append((step.name, arguments))
        return Named(step.name)


def test_the_flow_calls_the_registered_steps_in_order_each_with_what_it_needs(monkeypatch):
    monkeypatch.setattr(pipeline, "Run", Listener)
    pipeline.sft.fn()

    assert Listener.calls == [
        (name, tuple(built_in_step(name).needs)) for name in ("pin", *ALL_STEPS)
    ]


def test_every_declared_step_is_registered():
    files = (ROOT / "sft_core/pipeline/steps").glob("[!_]*.py")

    assert {file.stem for file in files} == {"pin", *ALL_STEPS}


@pytest.fixture
def extended(tmp_path):
    """A copy of the source, with the three changes that CONTRIBUTING.md describes."""
    source = copy_of_source(tmp_path / "source")
    guide = (ROOT / "CONTRIBUTING.md").read_text().partition("## A step")[2]
    file, register, flow = (source / name for name in re.findall(r"`(\S+\.py)`", guide)[:3])
    line = re.search(r"`(tasks\..*?)`", guide)[1]
    file.write_text(dedent(re.search(r"```python\n(.*?) *```", guide, re.S)[1]))
    register.write_text(register.read_text().replace('"tokenize",', '"tokenize", "long_rows",'))
    flow.write_text(re.sub(r"( +)tokens = .*\n", rf"\g<0>\1{line}\n", flow.read_text()))
    return User(tmp_path, PYTHONPATH=str(source))


@pytest.mark.slow
def test_a_new_step_is_one_file_one_registration_and_one_line_in_the_flow(extended, model_folder):
    data = write_jsonl(extended.folder / "rows.jsonl", graded(200))
    options = ("cot-verify", "--model", str(model_folder()), "--data", str(data))
    record = extended.json("run", *options, "--until", "long_rows")
    plan = json.loads(extended.sft("plan", *options, "--json").stdout)["steps"]
    expected = [*STEPS[:4], "long_rows", *STEPS[4:]]

    assert [step["name"] for step in record["steps"]] == [step["name"] for step in plan] == expected
    assert [record["steps"][4][key] for key in ("status", "figures")] == ["ran", {"long": 0}]
    assert (record["steps"][5]["status"], plan[4]["status"]) == ("skipped", "cached")
