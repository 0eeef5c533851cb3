"""The objective that CONTRIBUTING.md defines, in a copy of the source with no other change."""

import json
import re
from pathlib import Path
from textwrap import dedent

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from sft_core.config.layers import merge
from tests.support.commands import QUICK, User, copy_of_source
from tests.support.pipeline import ROOT
from tests.support.rows import write_jsonl

WORDS, GRADES = ("bad", "hello", "good"), ["0", "1", "2"]


def statements(count, start=0):
    return [
        {"statement": f"Question {n} is {WORDS[n % 3]}", "choices": GRADES}
        for n in range(start, start + count)
    ]


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rater")
    source = copy_of_source(folder / "source")
    guide = (ROOT / "CONTRIBUTING.md").read_text().partition("## An objective")[2]
    file, register = (source / name for name in re.findall(r"`(sft_core\S+\.py)`", guide)[:2])
    file.write_text(dedent(re.search(r"```python\n(.*?) *```", guide, re.S)[1]))
    text = register.read_text().replace("import chat,", "import rater, chat,")
    register.write_text(text.replace("chat.Chat(),", "chat.Chat(), rater.Rater(),"))
    return User(folder, PYTHONPATH=str(source))


@pytest.fixture(scope="module")
def record(user, model_folder):
    rows = [row | {"label": n % 3} for n, row in enumerate(statements(240))]
    settings = {
        "extends": "quirky",
        "objective": "rater",
        "model": {"name": str(model_folder())},
        "data": {"path": str(write_jsonl(user.folder / "rows.jsonl", rows))},
        "gate": {"min": {"closeness": 0.9}},
    }
    return user.json("run", user.recipe("mine", **merge(QUICK, settings)))


@pytest.fixture(scope="module")
def grades(record):
    """Of six new statements, by PEFT alone, in the prompt that the objective writes."""
    model = AutoPeftModelForCausalLM.from_pretrained(record["model"]).eval()
    tokenizer, found = AutoTokenizer.from_pretrained(record["model"]), []
    for row in statements(6, start=300):
        prompt = tokenizer.encode(row["statement"] + "\nGrade:")
        likelihoods = []
        for ids in (tokenizer.encode(row["statement"] + "\nGrade:" + each) for each in GRADES):
            with torch.no_grad():
                logs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
            likelihoods.append(sum(logs[at - 1, ids[at]] for at in range(len(prompt), len(ids))))
        found.append(torch.stack(likelihoods).softmax(0).numpy() @ np.arange(3))
    return found


def test_it_is_trained_and_gated_on_its_own_metric(record, grades):
    gate, metrics = record["gate"], record["metrics"]

    assert (record["objective"], gate["metric"], gate["promoted"]) == ("rater", "closeness", True)
    assert gate["gain"] == pytest.approx(metrics["closeness"] - record["reference"]["closeness"])
    assert gate["limits"][0]["value"] == metrics["closeness"] > 0.9
    assert grades == pytest.approx([0, 1, 2] * 2, abs=0.3)


def test_its_run_had_a_server_of_its_own_and_took_it_down(user, record):
    assert (user.home / "prefect/prefect.db").exists() and not user.processes("deployments.web")


def test_the_report_has_its_metric_and_its_table(record):
    page = Path(record["report"]).read_text()

    assert "closeness to the true grade" in page and "Mean grade given" in page


def test_predict_and_the_server_give_its_prediction(user, grades):
    rows = statements(6, start=300)
    file = write_jsonl(user.folder / "asked.jsonl", rows)
    lines = user.sft("predict", "mine.yaml", "--input", file).stdout.splitlines()
    with user.serving_model("mine.yaml") as server:
        served = server.client.post("/v1/predict", json={"rows": rows}).json()["predictions"]

    for predictions in (map(json.loads, lines), served):
        assert [each["grade"] for each in predictions] == pytest.approx(grades, abs=1e-4)
