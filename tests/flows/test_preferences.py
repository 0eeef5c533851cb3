"""From prompts to a preference-tuned model, as the manual's page has it: a teacher is distilled,
and DPO goes on from that champion."""

import json
import math
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from sft_core.config.layers import merge
from sft_core.data.tables import HOLDOUT, read_rows
from tests.support.chat_api import ChatApi
from tests.support.commands import User, ran, wait_for
from tests.support.pipeline import ROOT
from tests.support.rows import preferred, write_jsonl

SMALL = {
    "data": {"holdout": 0.4},
    "lora": {"rank": 8, "alpha": 32, "dropout": 0, "modules": "all-linear"},
    "train": {
        "max_steps": 30,
        "batch_size": 8,
        "learning_rate": 5e-3,
        "extra": {"logging_steps": 1},
    },
}


def step(record, name):
    return next(each for each in record["steps"] if each["name"] == name)


@pytest.fixture(scope="module")
def chain(tmp_path_factory, model_folder):
    user, base = User(tmp_path_factory.mktemp("chain")), model_folder("mistral")
    small = merge(SMALL, {"model": {"name": str(base), "dtype": "float32"}})
    write_jsonl(
        user.folder / "prompts.jsonl", [{"prompt": it["prompt"]} for it in preferred(100, 500)]
    )
    write_jsonl(user.folder / "pairs.jsonl", preferred(120))
    with ChatApi(lambda _: "The answer is hello") as teacher:
        sample = {
            "models": "big",
            "endpoint": teacher.url,
            "api": "chat",
            "grader": "none",
            "samples": 1,
        }
        data = {"path": "prompts.jsonl", "sample": sample, "train_on": "response"}
        user.recipe("student", extends="chat", **merge(small, {"data": data}))
        own = {"data": {"path": "pairs.jsonl"}, "train": {"init_from": "champion:student.yaml"}}
        user.recipe("tuned", extends="prefer", **merge(small, own))
        student = user.json("run", "student.yaml")
    return SimpleNamespace(
        user=user, base=base, student=student, tuned=user.json("run", "tuned.yaml")
    )


def test_dpo_starts_from_the_other_champion_and_is_promoted(chain):
    history = json.loads(Path(step(chain.tuned, "train")["output"], "history.json").read_bytes())
    report = Path(chain.tuned["report"]).read_text()

    assert chain.student["gate"]["promoted"] and chain.tuned["gate"]["promoted"]
    assert chain.tuned["objective"] == "preference"
    assert chain.tuned["gate"]["metric"] == "preference_accuracy"
    assert history[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert chain.tuned["reference"]["preference_accuracy"] == 0.5
    assert chain.tuned["reference"]["answer_tokens"] < 8  # The student's, which has learnt to stop.
    assert "Length of its own answers" in report and "Log-likelihood of a chosen token" in report


@torch.no_grad()
def test_the_rewards_are_those_of_transformers_and_peft(chain):
    tokenizer = AutoTokenizer.from_pretrained(chain.base)
    models = [
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(chain.base), each["model"])
        for each in (chain.tuned, chain.student)
    ]

    def reward(example):
        prompt = tokenizer.apply_chat_template(example.messages[:-1], add_generation_prompt=True)
        ids = torch.tensor([tokenizer.apply_chat_template(example.messages)["input_ids"]])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt["input_ids"]), -100)
        ours, theirs = (-each(ids, labels=labels).loss * (labels >= 0).sum() for each in models)
        return 0.1 * (ours - theirs)

    rows = read_rows(Path(step(chain.tuned, "balance")["output"], HOLDOUT))
    chosen, rejected = torch.tensor([list(map(reward, row.example.answers())) for row in rows]).T
    metrics = chain.tuned["metrics"]

    assert metrics["preference_accuracy"] == (chosen > rejected).float().mean() > 0.9
    assert metrics["chosen_reward"] == pytest.approx(chosen.mean().item(), abs=1e-4)
    assert metrics["reward_margin"] == pytest.approx((chosen - rejected).mean().item(), abs=1e-4)


def test_the_champion_answers_and_nothing_is_left_to_do(chain):
    asked = write_jsonl(chain.user.folder / "asked.jsonl", [{"prompt": "Question 7"}])
    plan = json.loads(chain.user.in_process("plan", "tuned.yaml", "--json"))
    answer = json.loads(chain.user.in_process("predict", "tuned.yaml", "--input", asked, "--json"))

    assert all(each["cached"] for each in plan["steps"] if each["name"] != "publish")
    assert plan["objective"] == "preference" and "response" in answer

    named = ("--set", "data.columns={chosen: better, rejected: worse}", "--input", asked, "--json")
    assert json.loads(chain.user.in_process("predict", "tuned.yaml", *named)) == answer


def test_another_shape_than_the_other_champions_is_refused_with_what_to_set(chain):
    refusal = chain.user.sft("plan", "tuned.yaml", "--set", "lora.rank=4", status=2)

    assert "lora.rank=8" in refusal.stderr


@pytest.mark.slow
def test_later_nights_score_only_new_pairs_and_a_worse_model_does_not_ship(chain):
    user = chain.user
    assert not ran(user.json("run", "tuned.yaml"))
    assert user.json("reproduce", chain.tuned["id"])["identical"]

    swapped = [it | {"chosen": it["rejected"], "rejected": it["chosen"]} for it in preferred(120)]
    write_jsonl(user.folder / "train.jsonl", swapped)
    write_jsonl(user.folder / "pairs.jsonl", preferred(150))
    grown = user.sft("run", "tuned.yaml", "--set", "gate.tolerance=0.1")
    assert "rows were scored before" in grown.stderr + grown.stdout

    # Its reference outlasts every output, and the other recipe's champion.
    for folder in ("outputs", "champions/student"):
        shutil.rmtree(user.home / folder)
    write_jsonl(user.folder / "validation.jsonl", preferred(60, 900))
    (user.folder / "train.jsonl").replace(user.folder / "pairs.jsonl")
    recipe = json.loads((user.folder / "tuned.yaml").read_text())
    recipe["data"]["splits"] = {"validation": "validation.jsonl"}
    recipe["train"]["init_from"] = None
    (user.folder / "tuned.yaml").write_text(json.dumps(recipe))
    worse = user.json("run", "tuned.yaml", status=3)
    assert worse["gate"]["verdict"] == "worse" and worse["reference"]["preference_accuracy"] > 0.9


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(chain, tmp_path):
    def train(name, kill):
        user = User(tmp_path / name)
        user.folder.mkdir()
        own = {
            "model": {"name": str(chain.base), "dtype": "float32"},
            "train": {"max_steps": 150, "save_steps": 10},
        }
        own["data"] = {"path": str(write_jsonl(user.folder / "pairs.jsonl", preferred(120)))}
        recipe = user.recipe("tuned", extends="prefer", **merge(SMALL, own))
        arguments = ("run", recipe, "--until", "train")
        if kill:
            run = user.start("sft", *arguments)
            wait_for(lambda: list(user.home.glob("work/*/checkpoint-*/seal.json")), every=0.02)
            run.kill()
            wait_for(lambda: run.poll() and not user.processes())
        record = user.json(*arguments)
        weights = Path(record["model"], "adapter_model.safetensors").read_bytes()
        return weights, step(record, "train")["figures"]

    (whole, _), (resumed, figures) = train("whole", kill=False), train("killed", kill=True)

    assert figures["resumed_from"] and whole == resumed


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_pairs_from_unit_tests_are_gated_on_the_pass_rate(chain, tmp_path):
    user = User(tmp_path)
    problems = [{"prompt": f"Question {n}", "tests": "assert good"} for n in range(100)]
    write_jsonl(tmp_path / "code.jsonl", problems)
    with ChatApi(lambda request: ("good=1", "good=0", "bad=1")[request["seed"] % 3]) as teacher:
        sample = {"models": "big", "endpoint": teacher.url, "api": "chat", "samples": 4}
        sample |= {"grader": "tests", "keep": "right", "max_tokens": 8}
        own = {
            "model": {"name": str(chain.base), "dtype": "float32"},
            "data": {"path": "code.jsonl", "sample": sample},
        }
        own["lora"] = {"rank": 0}
        first = merge(own, {"data": {"train_on": "response"}, "train": {"max_steps": 150}})
        user.recipe("student", extends="chat", **merge(SMALL, first))
        then = merge(own, {"data": {"sample": {"keep": "pairs"}}})
        then["train"] = {"init_from": "champion:student", "max_steps": 3}
        user.recipe("tuned", extends="prefer", **merge(SMALL, then))
        student = user.json("run", "student.yaml")
        tuned = user.json("run", "tuned.yaml", status=None)

    assert len(teacher.requests) == 400
    assert student["metrics"]["pass_rate"] > 0.1 and student["reference"]["pass_rate"] == 0
    assert tuned["gate"]["metric"] == "pass_rate" and tuned["metrics"]["preference_accuracy"] > 0.9
    assert tuned["reference"]["pass_rate"] == student["metrics"]["pass_rate"]


@pytest.mark.slow
def test_the_manuals_two_recipes_run_as_they_are_written(tmp_path, model_folder):
    """But for the model, the server, and a training that suits a tiny model."""
    page = (ROOT / "docs/preferences.md").read_text()
    user = User(tmp_path, SFT_ENDPOINT_KEY="OfTheTeacher", SFT_JUDGE_KEY="OfTheJudge")
    write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": f"Question {n}"} for n in range(400)])
    small = ("lora.rank=0", "train.batch_size=8", "train.max_steps=150", "model.dtype=float32")

    def run(name, rate):
        settings = (*small, "data.sample.max_tokens=8", f"train.learning_rate={rate}")
        options = [word for each in settings for word in ("--set", each)]
        return user.json("plan", name, *options)["requests"], user.json("run", name, *options)

    def reply(request):
        if "Verdict" in (asked := request["messages"][-1]["content"]):
            return "Yes" if "good" in asked else "No"
        return ("good", "bad")[request["seed"] % 2]

    with ChatApi(reply) as server:
        for name, recipe in re.findall(r"(?s)```yaml\n# (\S+)\n(.*?)```", page):
            recipe = recipe.replace("https://api.example.com/v1", server.url)
            recipe = recipe.replace("Qwen/Qwen2.5-1.5B-Instruct", str(model_folder("mistral")))
            (tmp_path / name).write_text(recipe)
        (for_student, _), (for_tuned, tuned) = run("student.yaml", 5e-3), run("tuned.yaml", 1e-4)

    assert for_student == 400 < len(server.requests) <= for_student + for_tuned
    assert server.keys == {"Bearer OfTheTeacher", "Bearer OfTheJudge"}
    assert tuned["gate"]["metric"] == "pass_rate" and tuned["gate"]["promoted"]
    assert tuned["metrics"]["pass_rate"] > tuned["reference"]["pass_rate"] > 0.1
