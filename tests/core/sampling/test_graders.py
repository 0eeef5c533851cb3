"""The grade step, with a function of the user's and with a judge."""

import pytest

from sft_core.base.errors import BadInput
from sft_core.commands.preview import Preview
from sft_core.grading.choice import grader_of
from sft_core.pipeline.plan import plan
from sft_core.reports import markdown
from sft_core.sampling.report import samples_report
from sft_core.sampling.stats import GradeStats
from tests.support.chat_api import ChatApi, judging
from tests.support.rows import write_jsonl
from tests.support.solvers import sums

OWN = {"grader": "grade.py:passes"}
PASSES = """
from helper import holds

def passes(solution, row):
    print("noise", file=open("calls", "a"), flush=True) or print("noise")
    return None if "cannot" in solution else holds(solution, row["Total"])
"""


@pytest.fixture
def own(project):
    """Its problems have no `answer`. `calls` counts what the function is asked."""
    problems = [{"question": each["question"], "Total": int(each["answer"])} for each in sums(12)]
    write_jsonl(project.problems, problems)
    (project.folder / "grade.py").write_text(PASSES)
    (project.folder / "helper.py").write_text("holds = lambda text, n: f'{{{n}}}' in text")
    project.calls = lambda: len((project.folder / "calls").read_text().splitlines())
    return project


@pytest.fixture
def judge():
    with ChatApi(judging) as server:
        server.sample = {"grader": "judge", "judge": {"endpoint": server.url, "model": "critic"}}
        yield server


def labels(project):
    return {(each["question"], each["sample"]): each["label"] for each in project.lines()}


def test_a_function_gets_each_distinct_solution_once_and_an_edit_only_regrades(own):
    assert own.made(sample=OWN) == 48
    totals = {each["question"]: each["answer"] for each in sums(12)}
    finished = [it for it in own.lines() + own.lines("unused.jsonl") if it["outcome"] != "cut_off"]
    first, calls = labels(own), own.calls()

    assert calls == len({(each["question"], each["solution"]) for each in finished}) < len(finished)
    assert all(
        it["label"] == (f"{{{totals[it['question']]}}}" in it["solution"]) for it in own.lines()
    )
    assert {each["outcome"] for each in finished if "cannot" in each["solution"]} == {"ungradable"}
    assert "boxed" not in own.server.requests[0]["prompt"]

    own.made(sample=OWN | {"keep": "right"})
    assert own.calls() == calls

    (own.folder / "helper.py").write_text("holds = lambda text, n: f'{{{n}}}' not in text")
    assert own.made(sample=OWN) == 0 and own.calls() == 2 * calls
    assert labels(own) == {key: not label for key, label in first.items()}


def test_a_few_faults_make_only_their_own_samples_ungradable(own):
    faults = ["1 / 0", "__import__('time').sleep(99)", "1", "__import__('os')._exit(0)", "exit()"]
    helper = f"holds = lambda _, n: eval(dict(zip((0, 2, 4, 6, 8), {faults})).get(n, 'True'))"
    (own.folder / "helper.py").write_text(helper)
    own.made(sample=OWN | {"samples": 2, "limits": {"seconds": 1}})
    notes = " ".join(each.get("grader_note", "") for each in own.lines("unused.jsonl"))

    assert {each["question"] for each in own.lines()}.isdisjoint(it["question"] for it in sums(4))
    for expected in ("ZeroDivisionError", "over 1 seconds", "returned 1,", "ended its process"):
        assert expected in notes
    assert len(own.lines()) > 5


def test_a_function_that_mostly_fails_fails_the_step_and_is_asked_again(own):
    (own.folder / "helper.py").write_text("def holds(text, n):\n    return bool(open('table'))")
    with pytest.raises(BadInput, match=r"first error is: FileNotFoundError.*helper.py, line 2"):
        own.made(sample=OWN)
    (own.folder / "table").touch()

    assert own.made(sample=OWN) == 0 and own.lines()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def other(): pass", "no function passes"),
        ("import not_here", "No module named 'not_here' .grade.py, line 1"),
        ("def passes(:", "cannot be read"),
    ],
)
def test_a_function_that_cannot_be_loaded_is_refused_by_its_check(own, source, message):
    (own.folder / "grade.py").write_text(source)
    with pytest.raises(BadInput, match=message):
        grader_of(own.home, own.resolved(sample=OWN).recipe.data, "own").check()


def test_the_plan_counts_a_judges_requests_and_only_a_run_sends_them(project, judge):
    def planned():
        found = plan(project.home, project.resolved(sample=judge.sample))
        return {each.name: each.requests for each in found.steps if each.requests}, found.requests

    assert planned() == ({"sample": 40, "grade": 160}, 200)
    assert project.steps(sample=judge.sample)["sample"]
    counts, _ = planned()
    previewed = next(iter(Preview(project.home, project.resolved(sample=judge.sample))))
    assert previewed.asked and not judge.requests

    project.made(sample=judge.sample)
    assert counts == {"grade": len(judge.requests)} and planned() == ({}, 0)

    before = len(judge.requests)
    write_jsonl(project.problems, sums(41))
    project.made(sample=judge.sample | {"keep": "all"})
    assert all("40 + 5" in str(each) for each in judge.requests[before:])
    assert len(judge.requests) > before


def test_the_report_says_how_often_the_judge_agrees_with_answers_and_labels(project, judge):
    given = {"solution": "So it is \\boxed{0}.", "label": True}  # True of the first problem alone.
    write_jsonl(project.problems, [each | given for each in sums(40)])
    by_answer = GradeStats.of(project.steps(sample={"instruction": ""})["grade"].graded["own"])
    project.made(sample=judge.sample)
    found = GradeStats.of(project.graded).agreement
    report = markdown.render(samples_report({"data.sample": project.graded}))

    assert found["answers"].solutions == by_answer.right + by_answer.wrong
    assert found["answers"].share == 1
    assert (found["labels"].solutions, found["labels"].rejects_right) == (40, 39)
    assert "2.5%" in report and "often contradicts the data's labels" in report
    assert "I have checked it" in report


@pytest.mark.parametrize(
    ("variables", "settings", "key"),
    [
        ({}, {}, None),
        ({"SFT_JUDGE_KEY": "OfTheJudge"}, {}, "Bearer OfTheJudge"),
        ({"SFT_JUDGE_KEY": "OfTheJudge", "MINE": "Named"}, {"key_env": "MINE"}, "Bearer Named"),
    ],
)
def test_a_judge_gets_only_its_own_key(project, judge, monkeypatch, variables, settings, key):
    for name, value in (variables | {"SFT_ENDPOINT_KEY": "OfTheGenerators"}).items():
        monkeypatch.setenv(name, value)
    with ChatApi() as teacher:
        sample = {"endpoint": teacher.url, "api": "chat", "models": "big", "max_problems": 3}
        project.made(sample=judge.sample | sample | {"judge": judge.sample["judge"] | settings})

    assert (teacher.keys, judge.keys) == ({"Bearer OfTheGenerators"}, {key})


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"grader": "test"}, "should be FILE.py:FUNCTION"),
        ({"grader": "judge"}, r"judge is missing"),
        ({"judge": {"endpoint": "http://localhost", "model": "a"}}, "would not be asked"),
        ({"grader": "none", "keep": "pairs"}, "pairs need a grader"),
        ({"api": "chat", "endpoint": None}, "is for a server"),
        ({"api": "chat", "prefill": "So"}, "needs the completions API"),
        ({"key_env": "sk-the-key-itself"}, "^[^-]*takes the name of the environment variable"),
    ],
)
def test_settings_that_cannot_work_are_refused(project, sample, message):
    with pytest.raises(BadInput, match=message):
        project.resolved(sample=sample)
