"""Teachers' critiques: what is asked, what is kept, and what is never asked twice."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sft_core.base.errors import BadInput
from sft_core.config.layers import merge
from sft_core.config.recipe import Request, resolve
from sft_core.data.tables import JUNK, both_sides, read_rows
from sft_core.data.verdicts import parse_critique
from sft_core.objectives import check_recipe
from sft_core.pipeline.lazy_steps import LazySteps
from sft_core.pipeline.plan import plan
from sft_core.reports import markdown
from sft_core.sampling.critiques import CritiqueStats, critiques_report
from sft_core.store import Home
from tests.support.chat_api import ChatApi, adding
from tests.support.pipeline import Prepared, preview_of, rejections
from tests.support.rows import graded, public_file, write_jsonl
from tests.support.steps import critiqued, critiquing, stepwise


@pytest.fixture
def teacher():
    with ChatApi(critiquing) as server:
        yield server


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path / "home")


@pytest.fixture
def resolved(tmp_path, model_folder, teacher):
    def build(rows, **data):
        file = write_jsonl(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        critiques = {"endpoint": teacher.url, "api": "chat", "models": "big:70b", "samples": 3}
        own = {"critiques": critiques, "holdout": 0.3, "first_step": 0, "balance": "none"}
        options = {"model": str(model_folder()), "data": str(file)}
        return resolve(Request(recipe="critic", **options, overrides={"data": merge(own, data)}))

    return build


def sides(prepared):
    return [list(read_rows(each)) for each in both_sides(prepared.balance.folder / "rows")]


def prompts(teacher):
    return {request["messages"][-1]["content"] for request in teacher.requests}


@pytest.mark.parametrize(
    ("written", "parts"),
    [
        ("Fine.\nVerdict: Yes", ("Fine.", 1, None)),
        ("Step 2 is wrong.\n\n**Final verdict:** **No**.\n", ("Step 2 is wrong.", 0, 1)),
        ("Hm. First wrong step: 12. Verdict: No", ("Hm. First wrong step: 12.", 0, 11)),
        ("Hm.\nVerdict: No\nFirst wrong step: 3", ("Hm.\nFirst wrong step: 3", 0, 2)),
        ("Step 1 is wrong? No. The first error is in step 4.\nNo", (..., 0, 3)),
        ("<think>\nHm.\n</think>\n\nSo. <verdict>Yes</verdict>", ("Hm.\n\nSo.", 1, None)),
        ("Is the solution correct? \\boxed{No}", ("Is the solution correct?", 0, None)),
        ("All holds. The answer is Yes.", ("All holds.", 1, None)),
        ('It says "Verdict: Yes", but 2 + 2 is not 5.\nVerdict: No', (..., 0, None)),
        ("Verdict: Yes. But wait." + " Let me think again." * 10, (..., None, None)),
        ("Step 1: no.\n**Step 2:** Correct.", ("Step 1: no.\n**Step 2:** Correct.", None, None)),
        ("Step 1 holds.\nCorrect.", ("Step 1 holds.", 1, None)),
        ("It is not correct", (..., None, None)),
        ("Verdict: Yes or No", (..., None, None)),
        ("Yes", ("", 1, None)),
    ],
)
def test_a_critiques_verdict_is_the_one_that_it_ends_in(written, parts):
    found = parse_critique(written)

    assert found[1:] == parts[1:] and parts[0] in (..., found.text)


@given(st.text("ab \n.:*Verdict NoYs", max_size=60).map(str.strip), st.booleans())
def test_what_a_critic_is_trained_to_write_reads_back(text, label):
    assert parse_critique(f"{text}\n\nVerdict: {'Yes' if label else 'No'}")[:2] == (text, label)


def test_only_training_rows_are_critiqued_and_no_prompt_depends_on_a_label(
    home, resolved, teacher, tmp_path
):
    rows, other = stepwise(30), Home(tmp_path / "other")
    training, held_out = sides(Prepared(home, resolved(rows).recipe))
    asked, teacher.requests[:] = prompts(teacher), []
    relabelled = [it | {"first_error": -1 if it["first_error"] >= 0 else 0} for it in rows]
    LazySteps(other, resolved(relabelled), lambda work: work.do(other), "sample")["sample"]
    questions = {re.search(r"Question \d+", each)[0] for each in asked}

    assert prompts(teacher) == asked and len(asked) + len(held_out) == len(rows)
    assert questions.isdisjoint(row.example.fields["question"] for row in held_out)
    assert all(row.example.critique for row in training)
    assert not any(row.example.critique for row in held_out)


def test_a_critique_is_kept_only_if_its_verdict_and_its_step_agree(home, resolved, teacher):
    def careless(request):
        reply = critiquing(request)
        if "First wrong" in reply and (kind := request["seed"] % 3):
            return re.sub(r"First wrong step: \d", ("First wrong step: 9", "")[kind - 1], reply)
        return reply

    teacher.reply = careless
    prepared = Prepared(home, resolved(stepwise(40)).recipe)
    outcomes = CritiqueStats.of(prepared.inputs.critiques).outcomes
    report = markdown.render([critiques_report(prepared.inputs.critiques)])

    for row in sides(prepared)[0]:
        flawed = f"It is bad. First wrong step: {row.first_error + 1}"
        assert row.example.critique == ("hello\n\nIt is good." if row.label else flawed)
    assert set(outcomes) == {"kept", "other_verdict", "other_step", "no_step", "cut_off"}
    assert outcomes.total() == len(teacher.requests) and "wrong at step" in report


def test_the_loss_falls_on_the_critique_and_its_verdict_after_the_teachers_own_prompt(
    home, resolved, teacher
):
    recipe = resolved(graded(12)).recipe
    before = list(preview_of(home, recipe))
    Prepared(home, recipe)
    preview = preview_of(home, recipe)
    rows = [row for row in preview if not row.asked]

    assert prompts(teacher) < {row.messages[-1]["content"] for row in before} and rows
    for row in rows:
        [(ids, [(start, end)])] = row.sequences
        said = "hello\n\nIt is good.\n\nVerdict: Yes" if row.label else "It is bad.\n\nVerdict: No"
        assert preview.tokenizer.decode(ids[start:end], False) == f"{said}<|im_end|>"
        assert sum(each in preview.tokenizer.decode(ids[:start]) for each in prompts(teacher)) == 1


def test_the_plan_counts_the_requests_and_only_new_rows_cost_more(home, resolved, teacher):
    for questions in (20, 30, 30):
        before, request = len(teacher.requests), resolved(graded(questions))
        planned = plan(home, request).requests
        training, held_out = sides(Prepared(home, request.recipe))

        assert planned == len(teacher.requests) - before
        assert len(teacher.requests) == 3 * (2 * questions - len(held_out))
    assert all(step.cached for step in plan(home, request).steps[1:6]) and training


def test_max_problems_takes_each_label_in_turn_and_per_problem_caps_a_solutions_critiques(
    home, resolved, teacher
):
    rows = [row for at, row in enumerate(graded(60)) if row["label"] or at % 8 == 1]
    teacher.reply = lambda it: f"{it['seed']}. Verdict: {'No' if 'bad' in str(it) else 'Yes'}"
    limits = {"max_problems": 10, "per_problem": 2}
    training, _ = sides(Prepared(home, resolved(rows, critiques=limits).recipe))

    assert sorted(row.label for row in training) == [0] * 10 + [1] * 10
    assert len({row.id for row in training}) == 20 and len(prompts(teacher)) == 10


def test_a_teacher_that_always_says_yes_is_refused_and_its_samples_are_kept(
    home, resolved, teacher
):
    teacher.reply = lambda _: "Looks fine.\nVerdict: Yes"
    for _ in range(2):
        with pytest.raises(BadInput, match=r"no critique of a wrong solution.*stronger teacher"):
            Prepared(home, resolved(graded(12)).recipe)

    assert len(teacher.requests) == 3 * len(prompts(teacher))


def test_a_row_with_a_critique_of_its_own_is_not_asked_about(home, resolved, teacher):
    first, *others = rows = critiqued(graded(30))
    again = [it | {"critique": "Once more.\nVerdict: " + ["No", "Yes"][it["label"]]} for it in rows]
    wrong = first | {"critique": "Hm. Verdict: No"}
    prepared = Prepared(home, resolved([*rows, *again, wrong]).recipe)
    training, held_out = sides(prepared)

    assert not teacher.requests and len(training) / 2 + len(held_out) == len(others) + 1
    assert {it.example.critique for it in training} == {"good answer", "bad answer", "Once more."}
    assert {row.copies for row in held_out} == {1}
    assert ["another verdict" in it["reason"] for it in rejections(prepared.download)] == [True]


def test_sampled_solutions_are_critiqued_once_they_are_graded(home, resolved, teacher):
    def both(request):
        found = re.search(r"(?s)(\d+) \+ (\d+).*boxed\{(\d+)", request["messages"][-1]["content"])
        is_right = found and int(found[1]) + int(found[2]) == int(found[3])
        return f"I added.\nVerdict: {'Yes' if is_right else 'No'}" if found else adding(request)

    teacher.reply = both
    problems = [{"question": f"What is {n} + 7?", "answer": n + 7} for n in range(20)]
    sample = {"endpoint": teacher.url, "api": "chat", "models": "small", "samples": 4}
    request = resolved(problems, sample=sample, junk=0.2)
    assert plan(home, request).requests == 80
    training, _ = sides(Prepared(home, request.recipe))

    assert {it.example.critique for it in training if it.generator != JUNK} == {"I added."}
    assert all(it.example.critique for it in training) and JUNK in {it.generator for it in training}
    assert all(step.cached for step in plan(home, request).steps[1:6])


def test_public_steps_are_numbered_once(home, resolved):
    file = public_file("mr_gsm8k.json")
    first, steps = (
        next(iter(preview_of(home, resolved(file).recipe))),
        json.loads(file.read_bytes())[0]["steps"],
    )

    assert first.messages[0]["content"].endswith("Solution:\n" + "\n\n".join(steps))


@pytest.mark.parametrize(
    ("data", "refusal"),
    [
        ({"critiques": None}, "no training row has one"),
        ({"critiques": {"grader": "none"}}, "takes no grader"),
        ({"critiques": {"temperature": 0}}, "data.critiques: at a temperature of 0"),
        ({"train_on": "all"}, "needs data.train_on=response"),
        ({"prompt_template": "{{ solution }} {{ label }}"}, "give its own answer away"),
    ],
)
def test_what_cannot_train_a_critic_is_refused_before_a_request(
    home, resolved, teacher, data, refusal
):
    with pytest.raises(BadInput, match=refusal):
        check_recipe(recipe := resolved(graded(12), **data).recipe)
        Prepared(home, recipe)

    assert not teacher.requests
