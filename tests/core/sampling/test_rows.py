"""Which samples become rows, and which rows are trained on."""

import json
from collections import Counter, defaultdict

import pytest

from deployments.previewing import print_rows
from sft_core.base.errors import BadInput
from sft_core.commands.preview import Preview
from sft_core.config.recipe import Request, resolve
from sft_core.data.tables import read_rows
from sft_core.pipeline.step import built_in_step
from sft_core.reports import markdown
from sft_core.sampling.report import samples_report, warnings_about
from sft_core.sampling.stats import GradeStats
from sft_core.text.profile import load_tokenizer
from sft_core.text.token_rows import TokenRows
from tests.support.rows import graded, write_jsonl
from tests.support.solvers import sums


def by_question(steps, side):
    found = defaultdict(list)
    for row in read_rows(steps["balance"].folder / f"rows/{side}.parquet"):
        fields = json.loads(row.body)["fields"]
        found[fields["question"]].append((fields.get("solution"), row.label))
    return found


def test_only_right_and_wrong_samples_become_rows(project):
    def solve(_model, total, random):
        return random.choice([
            (f"\\boxed{{{total}}}", "stop"), (f"\\boxed{{{total}1}}", "stop"),
            (f"\\boxed{{{total}}} or", "length"), ("Who knows?", "stop"),
            (r"\boxed{\frac{}}", "stop"),
        ])  # fmt: skip

    project.server.solve = solve
    project.made()
    rows, unused, figures = project.lines(), project.lines("unused.jsonl"), project.graded.figures

    assert all(row["label"] == (row["solution"] == f"\\boxed{{{row['answer']}}}") for row in rows)
    assert {(row["outcome"], row["solution"][-3:]) for row in unused} == {
        ("cut_off", " or"), ("no_answer", "ws?"), ("ungradable", "{}}"),
    }  # fmt: skip
    outcomes = Counter(row["outcome"] for row in rows + unused)
    assert outcomes == {name: figures[name] for name in outcomes} and outcomes.total() == 160


@pytest.mark.parametrize("keep", ["mixed", "all"])
def test_keep_picks_the_training_rows_and_held_out_problems_keep_every_sample(project, keep):
    settings = {"sample": {"keep": keep}, "data": {"balance": "none"}}
    project.made(**settings)
    sampled, steps = defaultdict(list), project.steps(**settings)
    for row in project.lines():
        sampled[row["question"]].append((row["solution"], row["label"]))
    trained, held = by_question(steps, "train"), by_question(steps, "holdout")
    expected = {
        question: sorted(set(rows))
        for question, rows in sampled.items()
        if question not in held and (keep == "all" or len({label for _, label in rows}) == 2)
    }

    assert {question: sorted(rows) for question, rows in trained.items()} == expected
    assert held == {question: sampled[question] for question in held}
    assert any(len(set(rows)) < len(rows) for rows in held.values())
    assert any(len({label for _, label in rows}) == 1 for rows in held.values())
    ids = TokenRows(steps["tokenize"].folder / "holdout").examples["id"]
    assert len(set(ids)) == sum(map(len, held.values()))
    assert by_question(project.steps(data={"balance": "both"}), "holdout") == held


def test_per_problem_takes_a_right_and_a_wrong_one_in_turn(project):
    trained = by_question(project.steps(sample={"samples": 16, "per_problem": 2}), "train")

    assert {tuple(sorted(label for _, label in rows)) for rows in trained.values()} == {(0, 1)}


def test_keep_right_trains_on_the_generators_own_prompt_and_its_right_answers(project):
    sample = {"keep": "right", "system": "Be brief.", "instruction": " Go.", "prefill": "Well. "}
    steps = project.steps(sample=sample)
    rows = TokenRows(steps["tokenize"].folder / "train")
    tokenizer = load_tokenizer(steps["download"].tokenizer.path)
    prompts = {each["prompt"].removesuffix("Well. ") for each in project.server.requests}

    assert len(rows) > 20 and set(rows.examples["label"]) == {-1}
    for example in range(len(rows)):
        [(ids, targets)] = rows.sequences(example)
        prompt = tokenizer.decode(ids[: targets[0]].tolist(), skip_special_tokens=False)
        a, _, b = prompt.partition("What is ")[2].partition("?")[0].split()
        assert prompt in prompts and "Be brief." in prompt and "? Go." in prompt
        total = int(a) + int(b)
        assert tokenizer.decode(ids[targets].tolist()) in (
            f"Well. So it is \\boxed{{{total}}}.", f"Well. Adding up, the answer is {total}.0"
        )  # fmt: skip


def test_sampled_rows_join_a_mix_and_a_fault_elsewhere_in_it_costs_no_sample(project):
    more = write_jsonl(project.folder / "more.jsonl", [{"unknown": 1, "columns": 2}])
    settings = {"data": {"sources": {"more": more}}, "validation": {"slice_by": "generator"}}
    with pytest.raises(BadInput, match=r"data\.sources\.more"):
        project.made(**settings)
    assert not project.server.written

    write_jsonl(more, graded(30))
    by_source = project.steps(**settings)["balance"].figures["by_source"]
    assert by_source["0"]["train"] and by_source["1"]["train"]
    assert "unmixed" in by_source["0"] and "unmixed" not in by_source["1"]


def test_problems_are_read_as_any_source_is(project):
    lines = ["Task;Result;Level;Family", "What is 1 + 1?;2;a;x", "What  is 1 + 1?;2;a;x"]
    lines += [f"What is {n} + 1?;Add. #### {n + 1};{'ab'[n % 2]};f{n // 4}" for n in range(2, 80)]
    lines += ["What is 99 + 1?;100;a;y", "What is 99 + 1?;7;a;y"]
    (project.folder / "p.csv").write_bytes(("\ufeff" + "\r\n".join(lines)).encode())
    own = {
        "path": "p.csv",
        "columns": {"question": "task", "answer": "result"},
        "where": {"level": "a"},
    }
    steps = project.steps(source=own, data={"group_by": "family"}, sample={"keep": "all"})
    figures = steps["download"].to_solve["own"].figures

    assert [figures[name] for name in ("problems", "repeats", "rejected", "filtered")] == [
        40,
        1,
        2,
        39,
    ]
    families = [
        {int(question.split()[2]) // 4 for question in by_question(steps, side)} - {0}
        for side in ("train", "holdout")
    ]
    assert all(families) and families[0].isdisjoint(families[1])


def test_a_validation_split_of_problems_is_what_is_held_out(project):
    write_jsonl(project.folder / "set/train.jsonl", sums(30))
    write_jsonl(project.folder / "set/validation.jsonl", sums(10, start=25))
    steps = project.steps(source={"path": "set"}, sample={"samples": 8})

    assert by_question(steps, "holdout").keys() == {each["question"] for each in sums(10, 25)}
    assert by_question(steps, "train").keys() <= {each["question"] for each in sums(25)}


@pytest.mark.parametrize(
    ("text", "reason", "words"),
    [
        (
            "So",
            "length",
            r"no solution is right.*100% of the samples were cut off. Raise .*max_tokens",
        ),
        (r"\boxed{-1}", "stop", "no solution is right.*stronger generator"),
        (r"\boxed{TOTAL}", "stop", "no solution is wrong"),
    ],
)
def test_samples_that_teach_nothing_are_refused_with_the_cause(project, text, reason, words):
    project.server.solve = lambda _, total, __: (text.replace("TOTAL", str(total)), reason)
    with pytest.raises(BadInput, match=words):
        project.steps()["balance"]


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        ({"serve": "vllm serve"}, "serve or endpoint"),
        ({"temperature": 0}, "all samples are alike"),
        ({"samples": 1}, "none has both"),
        ({"models": ["a/b", "a/b"]}, "twice"),
        ({"sampels": 3}, r"Did you mean data\.sources\.own\.sample\.samples"),
        (
            {"models": ["./nowhere"]},
            r"data\.sources\.own\.sample\.models: .*nowhere is not a folder",
        ),
        ({"models": ["champion:policy"]}, "policy has no champion"),
    ],
)
def test_a_bad_setting_is_named_before_anything_is_sampled(project, sample, words):
    with pytest.raises(BadInput, match=words):
        project.made(sample=sample)


def test_a_flow_without_the_sampling_steps_is_told_so(project):
    steps = project.steps()
    with pytest.raises(BadInput, match="sample and grade steps"):
        built_in_step("balance").work(steps, steps["download"])


def test_the_recipe_takes_other_problems_and_its_sampling_stays_out_of_other_sources():
    other = resolve(Request(recipe="sample-verify", data="owner/problems")).recipe.data
    mixed = resolve(Request(recipe="sample-verify", overrides={"data": {"sources": {"a": "a/b"}}}))

    assert (other.path, other.config, len(other.sample.models)) == (("owner/problems",), None, 5)
    assert not mixed.recipe.data.sampling


def test_an_endpoints_secret_is_not_in_the_recipe(project):
    recipe = project.resolved({"endpoint": f"{project.server.origin}?key=Secret123"}).recipe

    assert "Secret123" not in recipe.model_dump_json()


def test_the_preview_shows_prompts_until_there_are_rows_and_samples_nothing(project):
    def previewed():
        preview = Preview(project.home, project.resolved())
        return [
            (row, preview.tokenizer_of(row).decode(row.sequences[0].ids, skip_special_tokens=False))
            for row in preview
        ]

    prompts = previewed()
    assert not project.server.written and all(row.asked for row, _ in prompts)
    project.made()
    assert {text for _, text in prompts} == {each["prompt"] for each in project.server.requests}

    for (row, text), line in zip(previewed(), project.lines(), strict=True):
        assert row.label == line["label"] and line["solution"] in text and not row.asked


def test_the_preview_shows_the_unusable_problems_that_stop_a_run(project, capsys):
    write_jsonl(project.problems, [*sums(2), *(each | {"answer": ""} for each in sums(2, start=2))])
    print_rows(Preview(project.home, project.resolved()), 1)

    assert "problems.jsonl, row 3: the answer is empty" in capsys.readouterr().out
    with pytest.raises(BadInput, match="2 of the 4 rows"):
        project.made()


@pytest.mark.parametrize("shortcut", [None, "Length", "The generator"])
def test_the_report_warns_of_a_shortcut_to_the_label(project, model_folder, other_model, shortcut):
    def solve(model, total, random):
        chance = {"other": 0.9}.get(model, 0.1) if shortcut == "The generator" else 0.5
        is_right = random.random() < chance
        words = random.randint(1, 9) + 9 * (shortcut == "Length" and not is_right)
        return "hello " * words + f"<b>\\boxed{{{total + (not is_right)}}}", "stop"

    project.server.solve = solve
    project.made(sample={"models": [model_folder(), other_model]})
    warnings = list(warnings_about("data.sample", GradeStats.of(project.graded)))
    report = markdown.render(samples_report({"data.sample": project.graded}))

    assert [each.partition(" alone")[0] for each in warnings] == [shortcut] * bool(shortcut)
    assert ("wrong solutions are longer" in report) == (shortcut == "Length")
    assert "<b>" in report and "<b>" not in "".join(report.split("```")[::2])
