"""Step verifiers and critics, as their users run them."""

import json
import re
from pathlib import Path

import pytest

from sft_core.config.layers import merge
from sft_core.config.steps import ALL_STEPS
from tests.support.chat_api import ChatApi
from tests.support.commands import QUICK, User, ran
from tests.support.rows import public_file, write_jsonl
from tests.support.steps import blatant, critiquing, stepwise


def test_graded_rows_and_a_teacher_give_a_critic_and_the_second_night_samples_nothing(
    tmp_path, model_folder
):
    user, asked = User(tmp_path), blatant(1, 999)
    write_jsonl(tmp_path / "graded.jsonl", blatant(100))
    with ChatApi(critiquing) as teacher:
        critiques = {"endpoint": teacher.url, "api": "chat", "models": "big:70b", "samples": 2}
        settings = {
            "model": {"name": str(model_folder())},
            "data": {"path": "graded.jsonl", "critiques": critiques},
            "lora": {"rank": 0},
            "train": {"max_steps": 100, "learning_rate": 3e-3},
        }
        server = user.serve(user.recipe("mine", extends="critic", **merge(QUICK, settings)))
        try:
            user.environment |= user.exports
            nights = []
            for _ in range(2):
                user.call("prefect", "deployment", "run", "sft/mine", "--watch")
                nights.append((user.records()[0].model_dump(mode="json"), len(teacher.requests)))
        finally:
            server.kill()
            server.wait()
    (first, sent), (second, sent_by_then) = nights
    with user.serving_model("mine.yaml") as served:
        found = served.client.post("/v1/predict", json={"rows": asked}).json()["predictions"]

    assert ran(first) == list(ALL_STEPS) and first["objective"] == "critic"
    assert first["gate"]["promoted"] and first["metrics"]["accuracy"] > 0.9
    assert not ran(second) and sent == sent_by_then > 200
    assert "Critiques to read" in Path(first["report"]).read_text()
    assert [(it["verdict"], it["critique"]) for it in found] == [
        ("Yes", "hello\n\nIt is good."),
        ("No", "It is bad."),
    ]


def test_steps_go_from_sft_init_to_a_server_that_names_the_wrong_one(tmp_path, model_folder):
    user = User(tmp_path)
    rows = [it | {"first_error": it["first_error"] + 1 or "N/A"} for it in stepwise(120)]
    drafted = user.in_process("init", write_jsonl(tmp_path / "rows.jsonl", rows))
    (tmp_path / "rows.yaml").write_text(
        drafted.replace("first_step: FILL_IN", "first_step: 1").rpartition("Wrote")[0]
    )
    own = {"model": {"name": str(model_folder())}, "train": {"zero_stage": 2}}
    record = user.json("run", user.recipe("mine", extends="rows.yaml", **merge(QUICK, own)))
    solution = "Then 11 is good\n\nThen 12 was bad\n\nThen 10 is good"
    with user.serving_model("mine.yaml") as served:
        body = {"rows": [{"question": "Question 1", "solution": solution}]}
        [found] = served.client.post("/v1/predict", json=body).json()["predictions"]
        body = {"query": [f"Question 1{solution}<|endoftext|>"], "prompts": ["Question 1"]}
        rewards = served.client.post("/get_reward", json=body).json()["rewards"]

    assert (record["objective"], record["gate"]["verdict"]) == ("steps", "promoted")
    assert (
        record["metrics"]["first_error_f1"] > 0.9 > 0.5 > record["metrics"]["blind_first_error_f1"]
    )
    assert "Solutions, step by step" in Path(record["report"]).read_text()
    assert found["first_error"] == 1 and rewards == [pytest.approx(min(found["step_scores"]))]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["mr_gsm8k.json", "prm800k_sample.jsonl", "math_shepherd_sample.jsonl", "trl", "rlhflow"],
)
def test_a_public_shape_trains_as_it_is(tmp_path, model_folder, name):
    file = public_file(name if "." in name else "mr_gsm8k.json")
    if "." not in name:
        rows = []
        for row in json.loads(file.read_bytes())[::10]:
            labels = [at != row["label"] for at in range(len(row["steps"]))]
            said = zip(
                [f"{row['problem']} {row['steps'][0]}", *row["steps"][1:]], labels, strict=True
            )
            turns = [
                it
                for step, is_right in said
                for it in (
                    {"role": "user", "content": step},
                    {"role": "assistant", "content": "-+"[is_right]},
                )
            ]
            trl = {"prompt": row["problem"], "completions": row["steps"], "labels": labels}
            rows.append(trl if name == "trl" else {"conversations": turns})
        file = write_jsonl(tmp_path / "rows.jsonl", rows)
    user = User(tmp_path)
    drafted = user.in_process("init", file, "--out", "drafted.yaml")
    (tmp_path / "drafted.yaml").write_text(
        re.sub(r": FILL_IN", ": 0", (tmp_path / "drafted.yaml").read_text())
    )
    settings = (
        "train.max_steps=2",
        "train.batch_size=4",
        "data.holdout=0.5",
        "validation.max_rows=20",
    )
    options = [word for each in settings for word in ("--set", each)]
    record = user.json("run", "drafted.yaml", "--model", model_folder(), *options, status=3)

    assert "extends: step-verify" in drafted and ("FILL_IN" in drafted) == (name == "mr_gsm8k.json")
    assert record["state"] == "not-promoted" and {"train", "validate"} <= set(ran(record))
