"""No sample is made twice."""

import json
import shutil
import sqlite3
import sys
import threading
from random import Random

import pytest

from sft_core.base.errors import BadInput, Failure, Unavailable
from sft_core.pipeline.plan import plan
from sft_core.pipeline.steps.sample import solvers_of
from sft_core.store.samples import BANK, Sample, opened_bank
from tests.support.faults import FOR_GOOD
from tests.support.pipeline import ROOT
from tests.support.rows import write_jsonl
from tests.support.solvers import sums


def test_a_run_makes_only_the_samples_that_are_missing(project, model_folder, other_model):
    assert project.made() == 40 * 4
    first = project.lines()
    assert project.made() == 0

    write_jsonl(project.problems, sums(44)[::-1])
    assert project.made() == 4 * 4
    assert project.made(sample={"samples": 8}) == 44 * 4
    assert all(row in project.lines() for row in first)
    assert project.made(sample={"samples": 6}) == 0
    assert project.made(sample={"models": [other_model, model_folder()]}) == 44 * 4
    assert project.graded.figures["by_generator"].keys() == {"other", model_folder().name}


def test_a_corrected_answer_changes_the_labels_and_samples_nothing(project):
    project.made(sample={"samples": 8})
    write_jsonl(project.problems, [each | {"answer": int(each["answer"]) + 1} for each in sums(40)])

    assert project.made(sample={"samples": 8}) == 0
    right = [row for row in project.lines() if row["label"]]
    assert right and all(f"{{{row['answer']}}}" in row["solution"] for row in right)


def test_a_setting_samples_again_only_if_it_changes_what_a_model_writes(project, model_folder):
    write_jsonl(project.problems, sums(3))
    moved = shutil.copytree(model_folder(), project.folder / "moved")
    same = (
        {"keep": "all"},
        {"per_problem": 2},
        {"models": [moved]},
        {"endpoint": f"{project.server.origin}/v1"},
    )
    others = (
        *({"temperature": 0.5}, {"top_p": 0.5}, {"top_k": 5}, {"seed": 1}, {"max_tokens": 9}),
        *({"stop": "x"}, {"system": "Hello"}, {"instruction": " hello"}, {"prefill": "So"}),
    )
    project.made()

    assert [project.made(sample=each) for each in same] == [0] * len(same)
    assert [project.made(sample=each) for each in others] == [12] * len(others)


def test_a_failed_request_fails_the_step_and_the_retry_makes_only_the_rest(project):
    project.server.faults["complete"] = [None] * 15 + [500] * FOR_GOOD
    with pytest.raises(Unavailable, match=r"data\.sources\.own\.sample: the server is not"):
        project.made()
    project.server.faults.clear()

    assert project.made() == 25 * 4
    assert set(project.server.written.values()) == {4} and project.graded.figures["samples"] == 160


def test_two_runs_at_once_share_the_problems_that_they_have_in_common(project):
    runs = [project.steps(sample={"max_problems": most}) for most in (30, 40)]
    for each in runs:
        each["download"]
    threads = [threading.Thread(target=each.__getitem__, args=["sample"]) for each in runs]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()

    assert list(project.server.written.values()) == [4] * 40


def test_the_plan_counts_the_missing_samples_and_stores_nothing(project, monkeypatch):
    monkeypatch.setattr("sft_core.pipeline.plan.planned_memory", lambda *_: None)

    def planned(**sample):
        before = sorted(project.home.root.glob("[os]*/*/*"))
        steps = {each.name: each for each in plan(project.home, project.resolved(sample)).steps}
        assert sorted(project.home.root.glob("[os]*/*/*")) == before
        return steps["sample"].missing_samples, steps["sample"].status, steps["grade"].status

    assert planned() == (160, "run", "run")
    project.made()
    assert planned() == (0, "cached", "cached")
    assert planned(samples=5) == (40, "run", "run")
    write_jsonl(project.problems, sums(44))
    assert planned() == (16, "run", "run")


def test_a_bank_that_cannot_be_read_is_named_and_left_as_it_is(project):
    project.made()
    [file] = project.home.root.glob(f"samples/*/{BANK}")
    with sqlite3.connect(file) as connection:
        connection.execute("PRAGMA user_version = 2")
    with pytest.raises(Failure, match="newer sft"):
        project.made(sample={"samples": 5})

    file.write_bytes(b"x" * 5000)
    with pytest.raises(Failure, match=f"{file} is damaged"):
        project.made(sample={"samples": 5})
    assert file.read_bytes() == b"x" * 5000


def test_a_changed_byte_is_called_damage_and_never_changes_a_sample(tmp_path):
    samples = [Sample(n, 0, f"The answer is {n}. " * 9, 50, cut_off=False) for n in range(1, 60)]
    with opened_bank(file := tmp_path / BANK) as bank:
        bank.add(samples)
    whole, random, messages = file.read_bytes(), Random(0), []
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[random.randrange(100, len(whole))] ^= random.choice([1, 0x80, 0xFF])
        file.write_bytes(damaged)
        try:
            with opened_bank(file) as bank:
                bank.check()
                found = [each for sample in samples for each in bank.first(sample.prompt, 1)]
        except Failure as failure:
            messages.append(str(failure))
        else:
            assert found == samples

    assert len(messages) > 100 and all("is damaged" in each for each in messages)


def test_other_stop_tokens_make_the_samples_again_and_the_same_ones_do_not(project, model_folder):
    write_jsonl(project.problems, sums(3))
    folder = shutil.copytree(model_folder(), project.folder / "generator")
    added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    ids = {each["content"]: each["id"] for each in added}

    def made(*ends, **more):
        config = {"eos_token_id": [ids[each] for each in ends], **more}
        (folder / "generation_config.json").write_text(json.dumps(config))
        return project.made(sample={"models": [folder]})

    assert made("<|im_end|>") == 12
    assert made("<|im_end|>", temperature=0.1) == 0
    assert made("<|im_end|>", "<|im_start|>") == 12
    assert made("<|im_end|>") == 0


def test_an_endpoints_samples_are_never_taken_for_those_of_the_model_that_it_is_asked_for(project):
    project.made()

    def stored(**sample):
        steps = project.steps(sample=sample)
        key = steps.recipe.data.sample_key("own")
        [solver] = solvers_of(project.home, steps.recipe, steps["pin"], key, steps.do)
        return sum(
            map(len, solver.stored(steps["download"].to_solve["own"].folder / "questions.parquet"))
        )

    assert (stored(), stored(endpoint=None)) == (160, 0)


def test_only_what_follows_the_reasoning_is_graded(project):
    write_jsonl(project.problems, sums(3))
    texts = ["<think>\nIt is \\boxed{0}. Wait</think>\\boxed{0}", "<think>\\boxed{7}</think>A: 2"]
    project.server.solve = lambda _model, total, _random: (texts[total > 0], "stop")
    project.made(sample={"stop": "Wait", "samples": 1, "keep": "all"})

    assert [project.graded.figures[each] for each in ("no_answer", "right", "wrong")] == [1, 1, 1]


def test_reasoning_in_any_markup_is_trained_between_think_tags(project):
    write_jsonl(project.problems, sums(1))
    project.server.solve = lambda *_: ("[THINK]Is it 1?[/THINK]A: 0", "stop")
    project.made()

    assert {row["solution"] for row in project.lines()} == {"<think>\nIs it 1?\n</think>\n\nA: 0"}


@pytest.mark.parametrize(
    ("serve", "message"),
    [
        ("vllm serve '{model}", "cannot be read as a command: no closing quotation"),
        ("vllm serve {model} > log", "not run by a shell"),
        ("no-such-server {model}", "there is no program no-such-server"),
        ("problems.jsonl {model}", "is not executable"),
    ],
)
def test_a_serve_command_that_cannot_run_is_refused_with_the_cause(project, serve, message):
    with pytest.raises(BadInput, match=message):
        project.made(sample={"endpoint": None, "serve": serve})


@pytest.mark.parametrize("serve", ["./run.sh {port}", "run.sh {port}", "sh run.sh {port} serve"])
def test_a_serve_script_is_found_beside_the_recipe(project, serve):
    write_jsonl(project.problems, sums(2))
    (project.folder / "serve").touch()
    (script := project.folder / "run.sh").write_text(
        f'#!/bin/sh\n[ "${{2:-serve}}" = serve ] || exit 1\n'
        f"PYTHONPATH={ROOT} exec {sys.executable} -m tests.support.completions $1 0\n"
    )
    script.chmod(0o755)
    project.made(sample={"endpoint": None, "serve": serve})

    assert project.graded.figures["samples"] == 8
