"""`data.junk`: what is added to training, and what is not."""

import re

import pytest

from sft_core.base.errors import BadInput
from sft_core.data.row_stats import BalanceStats
from sft_core.data.tables import HOLDOUT, JUNK, read_rows
from sft_core.grading.answers import final_answer
from sft_core.reports import markdown
from sft_core.text.report import data_report
from sft_core.trust import junk, probes
from tests.support.pipeline import Prepared, mix_of, recipe_of
from tests.support.rows import graded, public_file, public_rows, write_jsonl
from tests.support.verifiers import ready_made, sums

CHATS = [{"prompt": f"Say {n}", "response": f"{n}"} for n in range(60)]


@pytest.fixture
def prepare(home, model_folder, tmp_path):
    def prepare(rows, share=0.25, recipe="cot-verify", **data):
        file = write_jsonl(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        data = {"holdout": 0.3, "junk": share} | data
        return Prepared(home, recipe_of(recipe, model_folder(), file, data=data))

    return prepare


def sides(prepared):
    """The training rows of the data, those that were added, and the held-out ones."""
    train = list(read_rows(prepared.balance.folder / "rows/train.parquet"))
    added = [row for row in train if row.generator == JUNK]
    return (
        train[: len(train) - len(added)],
        added,
        list(read_rows(prepared.balance.folder / HOLDOUT)),
    )


def solution(row):
    return row.example.fields["solution"]


@pytest.mark.parametrize("share", [0.05, 0.5, 1])
def test_that_share_is_added_as_wrong_and_the_other_rows_stay(prepare, share):
    without, prepared = prepare(sums(100), 0), prepare(sums(100), share)
    real, added, held_out = sides(prepared)

    assert (real, [], held_out) == sides(without)
    assert len(added) == round(share * len(real)) == BalanceStats.of(prepared.balance).junk
    assert {(row.label, row.example.label) for row in added} == {(0, 0)}
    assert len({row.id for row in (*real, *added)}) == prepared.tokenize.figures["train"]


def test_nothing_of_a_held_out_question_is_trained_on(prepare):
    real, added, held_out = sides(prepare(sums(100), 1))
    right = {solution(row) for row in real if row.label}

    assert {(it.group, it.question) for it in added} <= {(it.group, it.question) for it in real}
    for row in held_out:
        assert not any(row.example.fields["question"] in solution(each) for each in added)
    swapped = [row for row in added if "\nAnswer" in solution(row)]
    assert swapped and {solution(row) for row in swapped} <= right


def test_no_added_row_of_real_data_is_a_right_solution(prepare):
    rows = public_rows("gsm8k_graded.jsonl")[:1200]
    answers = {
        row["question"]: row["solution"].rpartition("A: ")[2] for row in rows if row["label"]
    }
    _, added, _ = sides(prepare(rows, 1, prompt_template="{{ question }} {{ solution }}"))
    worked = [row for row in added if "<<" in solution(row)]

    assert len(worked) > 100
    for row in worked:
        assert final_answer(solution(row)) != answers[row.example.fields["question"]]


def test_a_bare_answer_is_not_called_wrong_where_right_solutions_are_bare(prepare):
    rows = [row | {"solution": row["solution"].partition("\n")[2]} for row in sums(100)]
    real, added, _ = sides(prepare(rows, 1))
    answers = {row.question: final_answer(solution(row)) for row in real if row.label}

    def states_its_answer(row):
        return solution(row).strip("#*=$. ").endswith(answers[row.question])

    assert not any(map(states_its_answer, added))
    assert any(map(states_its_answer, sides(prepare(sums(100), 1))[1]))


def test_where_solutions_reason_some_of_the_junk_does_too(prepare):
    rows = [row | {"solution": f"<think>\nHm.\n</think>\n\n{row['solution']}"} for row in sums(100)]
    made_up = [it for it in map(solution, sides(prepare(rows, 1))[1]) if "Hm." not in it]

    assert 0.3 < sum("</think>" in each for each in made_up) / len(made_up) < 0.7


def test_a_file_that_is_sorted_by_label_gets_the_same_kinds(prepare):
    rows = sorted(sums(1600), key=lambda row: row["label"])

    assert any(solution(row).startswith("####") for row in sides(prepare(rows, 0.1))[1])


def test_the_data_report_counts_and_shows_it(prepare):
    prepared = prepare(sums(100))
    _, added, _ = sides(prepared)
    shown = markdown.render(
        data_report(prepared.outputs, prepared.inputs.tokenizer.path, prepared.summary)
    )

    assert re.search(rf"added by data.*junk \| {len(added)} ", shown)
    assert solution(added[0]) in shown.partition("Examples of data")[2]


def test_rows_that_are_added_later_change_little_of_the_junk(prepare):
    before, after = ({row.id for row in sides(prepare(sums(n)))[1]} for n in (400, 420))

    assert len(before & after) > 0.85 * len(before)


def test_its_words_are_not_those_of_the_probes():
    def phrases(wording):
        texts = [re.findall(r"[\w{}]+", each.lower()) for field in wording for each in field]
        triples = {tuple(words[at : at + 3]) for words in texts for at in range(len(words) - 2)}
        return triples | {each.lower() for field in wording for each in field}

    assert not phrases(junk.WORDING) & phrases(probes.WORDING)


@pytest.mark.parametrize(
    "prompt",
    [
        "Judge this.\n{question}\n## Proposed Solution:\n{solution}\nRight?",
        "Task: {question}\nAttempt: {solution}\nRight?",
        "{question}\n## Proposed Solution:\n{solution} Is that right?",
    ],
)
def test_ready_made_prompts_keep_their_frame_and_their_response(prepare, prompt):
    template = prompt.format(question="{{ question }}", solution="{{ solution }}")
    own = {"prompt_template": template} if "Task" in prompt else {}
    _, added, _ = sides(prepare(ready_made(sums(100), prompt), **own))
    frame = prompt.replace("?", r"\?").format(
        question=r"Case \d+: what is \d+ \+ \d+\?", solution=".+"
    )

    assert len(added) > 30
    for asked, said in (row.example.messages for row in added):
        assert re.fullmatch(frame, asked["content"], re.DOTALL)
        assert said["content"] == "No, it has a mistake."


def test_a_template_that_takes_the_solution_from_its_own_column_shows_the_junk(prepare):
    rows = [{"attempt": row.pop("solution")} | row for row in sums(50)]
    own = {"columns": {"solution": "attempt"}, "prompt_template": "{{ question }} {{ attempt }}"}
    prepared = prepare(rows, **own)
    rendered = read_rows(prepared.template.folder / "rows/train.parquet")
    prompts = [re.search(r"Case.*?<\|im_end", row.body)[0] for row in rendered]

    assert len(set(prompts)) == len(prompts) > len(sides(prepared)[0])


def test_in_a_mix_only_the_solutions_get_junk(home, model_folder, tmp_path):
    sources = {
        "chat": {"path": write_jsonl(tmp_path / "chat.jsonl", CHATS), "verdict": False},
        "sums": write_jsonl(tmp_path / "sums.jsonl", sums(100)),
    }
    recipe = mix_of("cot-verify", model_folder(), sources, data={"junk": 0.5, "holdout": 0.3})
    real, added, _ = sides(Prepared(home, recipe))

    assert [row.member for row in added] == [1] * round(sum(row.member for row in real) / 2)


@pytest.mark.parametrize(
    ("rows", "recipe", "data"),
    [
        (CHATS, "chat", {}),
        (ready_made(sums(50), "{question} {solution} Is it so?"), "cot-verify", {}),
        (graded(50), "cot-verify", {"prompt_template": "{{ question }}"}),
    ],
)
def test_rows_in_which_no_solution_can_be_found_are_refused(prepare, rows, recipe, data):
    with pytest.raises(BadInput, match=r"data\.junk .* cannot tell where the solution is"):
        prepare(rows, recipe=recipe, **data)


def test_a_column_of_another_name_can_say_who_wrote_a_solution(prepare):
    file = public_file("gsm8k_graded.jsonl")
    rows = [row | {"solution": row["solution"][-20:]} for row in public_rows(file.name)[:1200]]
    _, _, held_out = sides(prepare(rows, 0, columns={"generator": "solver"}))

    assert len({row.generator for row in held_out}) == 4 and len({r.stratum for r in held_out}) > 2
    with pytest.raises(BadInput, match=r"data\.columns\.generator is 'model', but .* 'solver'"):
        prepare(rows, 0, columns={"generator": "model"})
