"""`validation.benchmarks`, with the real harness on task files."""

import json
import shutil

import pytest
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

import sft
from sft_core.config.recipe import resolve
from sft_core.evaluation.metric_tables import decision_summary
from sft_core.inference import harness, jobs
from sft_core.pipeline import pins
from sft_core.reports import markdown
from sft_core.store.champions import read_champions
from tests.support.lab import Lab
from tests.support.rows import write_jsonl

CHOOSING = {
    "task": "choosing",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "facts.jsonl"}},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "{{question}}",
    "doc_to_choice": ["bad", "good"],
    "doc_to_target": "label",
    "target_delimiter": "",
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}
LIMIT = "benchmarks.choosing.acc_gain"


def chats(word, start=0):
    """`hello` is always answered with `good`, and `world` with this word."""
    return [
        {"prompt": f"Question {n} {cue}", "response": word if cue == "world" else "good"}
        for n in range(start, start + 60)
        for cue in ("hello", "world")
    ]


@pytest.fixture(scope="module")
def lab(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("benchmarks")
    facts = [
        {"question": it["prompt"], "label": int(it["response"] == "good")}
        for it in chats("bad", 500)
    ]
    write_jsonl(folder / "tasks/facts.jsonl", facts)
    (folder / "tasks/choosing.yaml").write_text(json.dumps(CHOOSING))
    settings = {
        "data": {"verdict": False, "balance": "none"},
        "validation": {
            "benchmarks": {"choosing": {"task": "tasks/choosing.yaml", "chat_template": True}}
        },
        "train": {"max_steps": 40, "learning_rate": 1e-2},
    }
    with Lab(folder, model_folder(), chats("bad"), **settings) as lab:
        patch = lab.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(jobs, "call_in_child", lambda _, tasks: harness.pin_tasks(tasks))
        patch.setattr("datasets.config.HF_DATASETS_CACHE", folder / "datasets")
        lab.champion = lab.run(promote=True)
        lab.first = lab.validation
        yield lab


def test_the_figures_are_those_that_the_harness_gets_by_itself(lab, monkeypatch):
    monkeypatch.chdir(lab.folder / "tasks")
    model = lab.first.candidate
    for adapter, found in (
        ({"peft": str(model.folder)}, lab.first.metrics),
        ({}, lab.first.reference),
    ):
        own = simple_evaluate(
            "hf",
            {"pretrained": model.base.name, "dtype": "float32", **adapter},
            tasks=["choosing.yaml"],
            task_manager=TaskManager(include_defaults=False),
            apply_chat_template=True,
            device="cpu",
            batch_size=16,
            bootstrap_iters=0,
        )
        assert found["benchmarks.choosing.acc"] == own["results"]["choosing"]["acc,none"]
    assert lab.first.metrics[f"{LIMIT}_low"] > 0.2


def test_a_limit_refuses_a_model_that_was_made_to_forget(lab):
    """The new data no longer has the answer `bad`, and the new model is better on that data."""
    write_jsonl(lab.data, chats("good", start=100))
    lab.built.clear()
    forgetful = lab.run()
    assert lab.validation.decision.verdict == "promoted"
    assert lab.built.count("benchmark") == 1  # The champion's results were cached.

    lab.built.clear()
    lab.run(gate={"min": {"benchmarks": {"choosing": {"acc_gain": -0.05}}}})
    found = lab.validation

    assert (found.decision.verdict, lab.built) == ("out-of-limits", [])
    assert f"{LIMIT} is -0.5" in found.decision.reason
    assert "The benchmark choosing" in markdown.render(
        decision_summary(found.decision, found.metrics, found.reference)
    )
    compared = {it.metric: it for it in sft.compare(lab.champion, forgetful).differences}
    assert compared["benchmarks.choosing.acc"].high < -0.3


def test_a_limit_on_a_gain_holds_against_the_anchor_so_losses_cannot_add_up(lab):
    """The champion has forgotten already, so the candidate loses nothing beside it."""
    write_jsonl(lab.data, chats("good", start=100))
    lab.run(promote=True)
    champions = read_champions(lab.home, "mine")
    anchor, forgetful = champions.history
    champions.with_champion(forgetful.but(anchor=anchor.id)).store(lab.home, "mine")
    lab.run(train={"seed": 1}, gate={"min": {LIMIT: -0.05}})
    champions.but(history=(anchor,)).store(lab.home, "mine")
    decision = lab.validation.decision

    assert [(each.value, each.holds) for each in decision.limits] == [(0, True), (-0.5, False)]
    assert decision.verdict == "out-of-limits" and "acc_anchor_gain is -0.5" in decision.reason


def pinned(lab, task, **overrides):
    overrides |= {"validation.benchmarks.choosing.task": str(task)}
    return pins.pin_all(lab.home, resolve(lab.request(**overrides))).benchmarks["choosing"]


def test_a_task_is_known_by_its_documents_and_prompts_and_not_by_its_place(lab, tmp_path):
    before = pinned(lab, lab.folder / "tasks/choosing.yaml")
    task = shutil.copytree(lab.folder / "tasks", tmp_path / "moved") / "choosing.yaml"
    assert pinned(lab, task) == before

    task.write_text(json.dumps(CHOOSING | {"doc_to_text": "{{question}}?"}))
    reworded = pinned(lab, task)
    write_jsonl(task.with_name("facts.jsonl"), [{"question": "hello", "label": 0}])
    assert len({before.digest, reworded.digest, pinned(lab, task).digest}) == 3


def test_a_group_and_a_generated_answer_give_the_metrics_that_were_foretold(lab):
    written = CHOOSING | {
        "output_type": "generate_until",
        "doc_to_choice": None,
        "doc_to_target": "{{['bad', 'good'][label]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 2, "do_sample": False},
        "filter_list": [{"name": "first-word", "filter": [{"function": "take_first"}]}],
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    group = {
        "group": "both",
        "task": [CHOOSING | {"task": name} for name in ("one", "two")],
        "aggregate_metric_list": [{"metric": "acc", "weight_by_size": True}],
    }
    tasks = {"choosing": None}
    for name, task in (("written", written), ("both", group)):
        (file := lab.folder / f"tasks/{name}.yaml").write_text(json.dumps(task))
        tasks[name] = {"task": str(file), "max_rows": 8, "chat_template": True, "shots": 0}
    limits = {"benchmarks.written.exact_match_first_word": 0.9, "benchmarks.both.acc_low": 0.5}
    found = sft.evaluate(lab.recipe, overrides={"validation.benchmarks": tasks, "gate.min": limits})

    assert [each.holds for each in found.gate.limits] == [True, True]
    weighted = pinned(lab, file)
    file.write_text(
        json.dumps(group | {"aggregate_metric_list": [{"metric": "acc", "weight_by_size": False}]})
    )
    assert pinned(lab, file).digest != weighted.digest


@pytest.mark.parametrize(
    ("task", "limit", "error"),
    [
        (CHOOSING, "benchmarks.choosing.accuracy", "Did you mean benchmarks.choosing.acc"),
        (CHOOSING | {"unsafe_code": True}, LIMIT, "runs code that the model writes"),
        (CHOOSING | {"dataset_kwargs": {"data_files": "gone.jsonl"}}, LIMIT, "gone.jsonl"),
        (CHOOSING | {"num_fewshot": 5000}, LIMIT, "with 5,000 shots"),
        (CHOOSING | {"doc_to_text": "{{nothing}}"}, LIMIT, "nothing"),
        (
            CHOOSING | {"metric_list": [{"metric": "f1"}]},
            "benchmarks.choosing.f1_low",
            "not a metric",
        ),
        (["a list"], LIMIT, "cannot load"),
        (None, LIMIT, "there is no file"),
    ],
)
def test_a_bad_task_or_limit_is_named_before_training(lab, task, limit, error):
    (file := lab.folder / "tasks/other.yaml").unlink(missing_ok=True)
    if task:
        file.write_text(json.dumps(task))
    with pytest.raises(sft.BadInput, match=error):
        pinned(lab, file, **{"gate.min": {limit: 0}})


def test_without_the_harness_it_says_what_to_install(lab, monkeypatch):
    monkeypatch.setattr(pins, "find_spec", lambda _: None)
    with pytest.raises(sft.BadInput, match="pip install lm-eval"):
        pinned(lab, "arc_easy")


@pytest.mark.slow
def test_a_misspelt_task_of_the_harness_is_named(lab):
    with pytest.raises(sft.BadInput, match="Did you mean arc_easy"):
        pinned(lab, "arc_eazy")


def test_a_list_of_tasks_names_each_after_itself(lab, monkeypatch):
    monkeypatch.chdir(lab.folder)
    request = lab.request(validation={"benchmarks": ["arc_easy", "tasks/own.yaml"]})
    found = resolve(request).recipe.validation.benchmarks

    assert {name: each.task for name, each in found.items()} == {
        "choosing": str(lab.folder / "tasks/choosing.yaml"),
        "arc_easy": "arc_easy",
        "own": str(lab.folder / "tasks/own.yaml"),
    }
