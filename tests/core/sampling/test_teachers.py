"""Teachers behind a chat API: distillation, and preference pairs."""

import pytest

from sft_core.base.errors import BadInput
from sft_core.commands.preview import Preview
from sft_core.data.row_stats import rejections
from sft_core.data.tables import both_sides, read_rows
from sft_core.objectives import form_of, objective_for
from sft_core.pipeline.plan import plan
from sft_core.sampling.report import outcomes_in_words
from sft_core.sampling.stats import GradeStats
from tests.support.chat_api import ChatApi, judging
from tests.support.rows import public_file, write_jsonl
from tests.support.solvers import sums

TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is 1 + 1?"},
    {"role": "assistant", "content": "Eleven"},
    {"role": "user", "content": "And 2 + 2?"},
]


@pytest.fixture
def teacher():
    with ChatApi() as server:
        server.sample = {"endpoint": server.url, "api": "chat", "models": "big:70b"}
        server.distil = server.sample | {"grader": "none", "samples": 1}
        yield server


def trained_text(project, sample):
    preview = Preview(project.home, project.resolved(sample=sample))
    return [
        [
            preview.tokenizer.decode(ids[start:end], False)
            for ids, spans in row.sequences
            for start, end in spans
        ]
        for row in preview
    ]


def objective_of_run(steps):
    return objective_for(steps.recipe, form_of(steps.recipe, steps["balance"]))


def test_prompts_in_any_format_are_sent_as_they_are_and_only_the_teachers_answer_is_trained(
    project, teacher
):
    prompts = [
        {"messages": TURNS},
        {"messages": [*TURNS[1:], {"role": "assistant", "content": "An old answer"}]},
        {"conversations": [{"from": "human", "value": "Is 3 + 3 six?"}]},
        {"prompt": "Sum 4 + 4", "system": "Be kind."},
        {"prompt": [{"role": "user", "content": "Sum 5 + 5"}]},
        {"instruction": "Add them.", "input": "6 + 6"},
        {"question": "What is 7 + 7?"},
    ]
    write_jsonl(project.problems, prompts)
    teacher.reply = lambda request: f"Answer {len(request['messages'])}"
    project.made(sample=teacher.distil)
    sent = [[turn["content"] for turn in each["messages"]] for each in teacher.requests]

    assert {each["model"] for each in teacher.requests} == {"big:70b"}
    assert sorted(sent) == sorted([
        [each["content"] for each in TURNS], [each["content"] for each in TURNS[1:]],
        ["Is 3 + 3 six?"], ["Be kind.", "Sum 4 + 4"], ["Sum 5 + 5"], ["Add them.\n\n6 + 6"],
        ["What is 7 + 7?"],
    ])  # fmt: skip
    assert trained_text(project, teacher.distil) == [
        [f"Answer {turns}<|im_end|>"] for turns in (4, 3, 1, 2, 1, 1, 1)
    ]


@pytest.mark.parametrize("name", ["alpaca.json", "sharegpt.json", "prompt_completion.jsonl"])
def test_the_prompts_of_a_public_file_are_distilled_into_a_chat_model(project, teacher, name):
    teacher.reply = lambda _: "Quite so."
    settings = {
        "source": {"path": public_file(name)},
        "sample": teacher.distil | {"max_problems": 20},
    }
    planned, steps = plan(project.home, project.resolved(**settings)), project.steps(**settings)
    rows = list(read_rows(*both_sides(steps["balance"].folder / "rows")))

    assert planned.requests == len(teacher.requests) == len(rows) == 20
    assert {each.example.messages[-1]["content"] for each in rows} == {"Quite so."}
    assert objective_of_run(steps).gate.name == "loss_per_byte"


def test_only_finished_answers_are_kept_and_none_is_asked_for_twice(project, teacher):
    replies = [
        {"content": "Four", "reasoning": "Add."},
        {"content": "Fo", "finish_reason": "length"},
        {"refusal": "No."},
        {"content": "", "reasoning": "Hm."},
    ]
    teacher.reply = lambda request: replies[int(request["messages"][0]["content"].split()[2]) % 4]
    project.made(sample=teacher.distil)
    words = outcomes_in_words(GradeStats.of(project.graded))
    write_jsonl(project.problems, sums(44))
    project.made(sample=teacher.distil)

    assert words == "40 samples for 40 problems: 10 kept, 10 cut off, 20 no answer"
    assert {each["solution"] for each in project.lines()} == {"<think>\nAdd.\n</think>\n\nFour"}
    assert len(teacher.requests) == 44


def test_a_prompt_that_a_teacher_cannot_be_given_whole_is_set_aside(project, teacher):
    tools = [{"name": "add"}]
    odd = [
        {"messages": TURNS, "tools": tools},
        {"prompt": "See 1 + 1", "image": "a.png"},
        {"id": 1},
    ]
    write_jsonl(project.problems, [*sums(80), *odd])
    problems = project.steps(sample=teacher.distil)["download"].to_solve["own"]

    assert [each.reason.split(",")[0].split(":")[0] for each in rejections([problems])] == [
        *("the row has tools", "the row has `image`", "there is no question")
    ]


@pytest.mark.parametrize(("name", "is_shared"), [("org/model", True), ("teacher", False)])
def test_a_bare_name_is_another_model_at_another_server(project, teacher, name, is_shared):
    project.made(sample=teacher.distil | {"models": name})
    with ChatApi() as other:
        project.made(sample=teacher.distil | {"models": name, "endpoint": other.url})

    assert len(other.requests) == (0 if is_shared else 40)


@pytest.mark.parametrize("name", ["model.gguf", "accounts/us/models/big", "problems.jsonl", "7"])
def test_a_name_that_looks_like_a_path_reaches_the_server_as_it_was_written(project, teacher, name):
    project.made(sample=teacher.distil | {"models": name, "max_problems": 1})

    assert teacher.requests[0]["model"] == name


def test_one_key_is_not_sent_to_two_servers(project, teacher, monkeypatch):
    monkeypatch.setenv("SFT_ENDPOINT_KEY", "OfOneOfThem")
    with ChatApi() as other:

        def run(**more):
            second = {
                "path": "problems.jsonl",
                "sample": teacher.distil | {"endpoint": other.url} | more,
            }
            project.made(sample=teacher.distil, data={"sources": {"second": second}})

        with pytest.raises(BadInput, match="which server SFT_ENDPOINT_KEY is for"):
            run()
        assert not (teacher.asked or other.asked)
        run(key_env="NOT_SET")

    assert (teacher.keys, other.keys) == ({"Bearer OfOneOfThem"}, {None})


def test_one_key_is_not_sent_to_two_judges(project, teacher, monkeypatch):
    monkeypatch.setenv("SFT_JUDGE_KEY", "OfOneOfThem")
    with ChatApi(judging) as first, ChatApi(judging) as second:

        def judged_by(server, **more):
            judge = {"endpoint": server.url, "model": "a", **more}
            return teacher.sample | {"samples": 2, "grader": "judge", "judge": judge}

        def run(**more):
            source = {"path": "problems.jsonl", "sample": judged_by(second, **more)}
            project.made(sample=judged_by(first), data={"sources": {"second": source}})

        with pytest.raises(BadInput, match="which server SFT_JUDGE_KEY is for"):
            run()
        assert not (teacher.asked or first.asked or second.asked)
        run(key_env="NOT_SET")

    assert (teacher.keys, first.keys, second.keys) == ({None}, {"Bearer OfOneOfThem"}, {None})


def test_pairs_are_made_of_stored_samples_across_generators(project, teacher):
    sample = teacher.sample | {"models": ["big", "small"], "samples": 2}
    project.made(sample=sample | {"keep": "all"})
    solutions, sent = project.lines(), len(teacher.requests)
    steps = project.steps(sample=sample | {"keep": "pairs"})
    sides = [list(read_rows(each)) for each in both_sides(steps["balance"].folder / "rows")]

    def distinct(question, label):
        return {
            it["solution"] for it in solutions if (it["question"], it["label"]) == (question, label)
        }

    assert len(teacher.requests) == sent
    for question in (each["question"] for each in sums(40)):
        pairs = [it.example for side in sides for it in side if it.example.question() == question]
        chosen = {it.messages[-1]["content"] for it in pairs}
        rejected = {it.rejected[0]["content"] for it in pairs}
        right, wrong = distinct(question, True), distinct(question, False)
        assert chosen <= right and rejected <= wrong
        assert len(pairs) == len(chosen) == len(rejected) == min(len(right), len(wrong))
    assert {row.group for row in sides[0]}.isdisjoint(row.group for row in sides[1])
    assert (objective := objective_of_run(steps)).name == "preference"
    assert objective.gate.name == "pass_rate"
    previewed = list(Preview(project.home, steps.resolved))
    assert len(previewed) == sum(map(len, sides)) and all(it.rejected_answer for it in previewed)
