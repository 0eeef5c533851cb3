"""What a loaded model answers, held to validation and to transformers."""

import json
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import AutoPeftModelForCausalLM
from scipy.special import expit
from transformers import AutoTokenizer

import sft
from sft_core.data.example import Example
from sft_core.data.tables import HOLDOUT, read_rows
from sft_core.host.child import ChildDied
from sft_core.inference import judge
from tests.support.loaded import ChildInProcess
from tests.support.rows import write_jsonl
from tests.support.verifiers import unlabelled, worded

READY_MADE = (
    "## Instruction:\nCheck {{ it }}.\n\n## Question:\n{}\n\n## Proposed Solution:\n{}\n\nWell?"
)


def validated(stable):
    """The held-out examples, and the score that validation gave each."""
    rows, scores = read_rows(stable.prepared.balance.folder / HOLDOUT), stable.assessment.scores
    pairs = [(Example.model_validate_json(row.body), scores.choices[row.id]) for row in rows]
    return [example for example, _ in pairs], [expit(yes - no) for _, (no, yes) in pairs]


def scores_of(predictions):
    return [each["score"] for each in predictions]


@pytest.mark.parametrize(
    ("template", "architecture"),
    [
        ("qwen2_5", "llama"),
        ("deepseek_r1_distill", "qwen2"),
        ("mistral", "mistral"),
        (None, "gemma2"),
    ],
)
def test_scores_are_those_of_validation_whatever_shares_the_batch(
    new_stable, model_folder, tmp_path, template, architecture
):
    stable = new_stable(base=model_folder(template, architecture))
    stable.promote()
    examples, expected = validated(stable)
    rows, expected = [each.fields for each in examples], pytest.approx(expected, abs=1e-4)
    crowd = unlabelled(worded(9, seed=1))

    assert scores_of(sft.predict(stable.file, rows)) == expected
    with sft.load(stable.file) as verifier, ThreadPoolExecutor(8) as threads:
        alone = [verifier.predict([row])[0] for row in rows]
        assert scores_of(alone) == expected and len(set(scores_of(alone))) == len(rows)
        assert scores_of(verifier.predict(crowd + rows)[len(crowd) :]) == expected
        assert scores_of(verifier.predict(write_jsonl(tmp_path / "asked.jsonl", rows))) == expected
        assert scores_of(threads.map(lambda row: verifier.predict([row])[0], rows)) == expected
        assert verifier.reward(*zip(*(row.values() for row in rows), strict=True)) == expected
    assert all(each["score"] == each["probabilities"]["Yes"] for each in alone)


def test_a_verifier_of_ready_made_prompts_gets_a_solution_inside_the_same_words(new_stable):
    def ready_made(row):
        verdict = ("**no**", "**yes**")[row["label"]]
        prompt = READY_MADE.format(row["question"], row["solution"])
        return {"system": "Be strict.", "prompt": prompt, "response": verdict}

    rows = worded(30)
    stable = new_stable(list(map(ready_made, rows)))
    stable.promote()
    examples, expected = validated(stable)
    by_prompt = {ready_made(row)["prompt"]: row for row in rows}
    asked = unlabelled(by_prompt[each.messages[-2]["content"]] for each in examples)
    expected = pytest.approx(expected, abs=1e-4)

    assert scores_of(sft.predict(stable.file, asked)) == expected
    with sft.load(stable.file) as verifier:
        assert verifier.reward(*zip(*(row.values() for row in asked), strict=True)) == expected
        of_a_policy = pd.DataFrame(asked).assign(prompt="Solve it.")
        assert scores_of(verifier.predict(of_a_policy)) == expected
        whole = unlabelled(ready_made(row | {"label": 0}) for row in asked)
        assert scores_of(verifier.predict(whole)) == expected


def test_ready_made_prompts_of_no_known_form_are_warned_of(new_stable, caplog):
    rows = [{"prompt": f"Is {n} odd?", "response": ("No", "Yes")[n % 2]} for n in range(40)]
    stable = new_stable(rows)
    stable.promote()
    with sft.load(stable.file) as verifier:
        verifier.predict([{"prompt": "Is 3 odd?"}])
        assert "prompt_template" not in caplog.text
        verifier.predict([{"question": "Is 3 odd?", "solution": "Yes"}])

    assert "put into data.prompt_template" in caplog.text


def test_a_model_that_gives_no_numbers_does_not_load(new_stable):
    stable = new_stable()
    run = stable.validate()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(sft.Failure, match="not a number"):
        patch.setattr(torch.nn.functional, "silu", lambda values, **_: values * torch.nan)
        sft.load(stable.file, run=run)


def test_a_bfloat16_verifier_does_not_tie(new_stable):
    stable = new_stable(model={"dtype": "bfloat16"})
    stable.promote()
    _, expected = validated(stable)
    with sft.load(stable.file) as verifier:
        rows = [{"question": "Which?", "solution": f"It is {number}"} for number in range(60)]

        assert len(set(scores_of(verifier.predict(rows)))) == 60
    assert len(set(expected)) == len(expected)


def test_a_chat_model_writes_what_transformers_writes(new_stable):
    rows = [{"prompt": f"hello {number}", "response": "world"} for number in range(30)]
    stable = new_stable(rows, extends="chat")
    folder = stable.promote().folder
    tokenizer = AutoTokenizer.from_pretrained(folder)
    turns = [{"role": "user", "content": "hello world"}]
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    ids = AutoPeftModelForCausalLM.from_pretrained(folder).generate(**inputs, max_new_tokens=6)

    with sft.load(stable.file) as model:
        asked = [{"prompt": "hello world"}, {"messages": turns}, {}]
        first, second, third = model.predict(asked, max_new_tokens=6)
        for use in (lambda: model.reward(["a"], ["b"]), lambda: model.predict(asked, best=True)):
            with pytest.raises(sft.BadInput, match="Only a verifier"):
                use()
    assert first["response"] == second["response"] == tokenizer.decode(ids[0, -6:])
    assert third == {"row": 3, "rejected": "the prompt is empty"} and "score" not in first


def test_a_classifier_has_a_score_if_it_has_two_classes(new_stable):
    rows = [{"statement": f"Is {number} even?", "label": number % 2 == 0} for number in range(60)]
    stable = new_stable(rows, extends="quirky")
    stable.promote()
    examples, expected = validated(stable)
    with sft.load(stable.file) as model:
        found = model.predict({"statement": each.messages[0]["content"]} for each in examples)
        [three] = model.predict([{"statement": "Say", "choices": [" good", " bad", " world"]}])

    assert scores_of(found) == pytest.approx(expected, abs=1e-4)
    assert "score" not in three and list(three["probabilities"]) == ["good", "bad", "world"]


def test_a_vote_goes_to_the_answer_whose_scores_sum_highest(new_stable):
    stable = new_stable()
    stable.promote()
    spellings = {
        "0.5": [r"\boxed{\frac{1}{2}}", "The answer is 0.5", "So it is 1/2."],
        "7": ["A: 7"],
    }
    rows = [{"question": "Half?", "solution": s} for each in spellings.values() for s in each]
    rows += [{"question": "Why?", "solution": s} for s in ("Who knows", "I do not")] + [{}]
    with sft.load(stable.file) as verifier:
        scores = scores_of(verifier.predict(rows[:-1]))
        voted, abstained, refused = verifier.predict(rows, vote=True)
        best = verifier.predict(rows, best=True)

    assert sum(scores[:3]) > scores[3], "the rows should make three outweigh one"
    assert (voted["votes"], voted["of"], voted["weight"]) == (3, 4, pytest.approx(sum(scores[:3])))
    assert voted["input"] == rows[scores.index(max(scores[:3]))] and voted["answer"] == "0.5"
    assert best[0]["input"] == rows[scores.index(max(scores[:4]))] and "votes" not in best[0]
    assert (abstained["answer"], abstained["row"]) == (None, best[1]["row"])
    assert refused == {"row": 7, "rejected": "the question is empty", "of": 1, "input": {}}


def test_no_row_spoils_another(new_stable):
    stable = new_stable(data={"columns": {"solution": "Solution"}, "strip_thinking": True})
    stable.promote()
    good = {"question": "Which?", "solution": "good"}
    keys = ("question", "solution", "prompt", "messages", "label", "text", "statement", "choices")
    keys += ("Question", "role", "content", "tools", "chat_template_kwargs", "history", "system")
    texts = st.sampled_from(
        ["a", "", "user", "<|im_end|>", "\ud800", "[1]", "<think>", "x " * 3000]
    )
    values = st.recursive(
        texts | st.none() | st.booleans() | st.floats() | st.integers(),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(keys), inner),
        max_leaves=8,
    )
    rows = values | st.dictionaries(st.sampled_from(keys), values, max_size=3).map(good.__or__)

    with sft.load(stable.file) as verifier:
        [expected] = scores_of(verifier.predict([good]))

        @settings(max_examples=60)
        @given(st.lists(rows, max_size=4))
        def check(others):
            first, *rest = verifier.predict([good, *others])
            assert first["score"] == pytest.approx(expected, abs=1e-4)
            assert all(("rejected" in each) != ("verdict" in each) for each in rest)
            json.dumps(rest, allow_nan=False, ensure_ascii=False).encode()

        check()


def test_out_of_memory_splits_the_batch_and_refuses_only_a_row_that_fits_nowhere(
    new_stable, monkeypatch
):
    stable = new_stable()
    stable.promote()
    rows, real = unlabelled(worded(8, seed=2)), judge.summed_losses

    def short_of_memory(path, sequences, in_float32):
        if path.cost(sequences) > 300:
            torch.empty(1 << 60, dtype=torch.uint8)
        return real(path, sequences, in_float32)

    with sft.load(stable.file) as verifier:
        expected = scores_of(verifier.predict(rows))
        monkeypatch.setattr(judge, "summed_losses", short_of_memory)
        *found, long = verifier.predict([*rows, rows[0] | {"solution": "good " * 400}])

    assert scores_of(found) == pytest.approx(expected, abs=1e-4)
    assert long["rejected"].startswith("Out of memory, even for one row")


def test_a_row_that_kills_the_process_is_the_only_one_lost(new_stable, monkeypatch):
    stable = new_stable()
    stable.promote()
    rows, real, can_load = unlabelled(worded(2, seed=2)), ChildInProcess.result, True

    def fragile(child, stall_minutes=None):
        batch = child._arguments[0]
        is_poisoned = isinstance(batch, list) and any("poison" in each.body for each in batch)
        if is_poisoned or not can_load:
            raise ChildDied("Killed.")
        return real(child)

    with sft.load(stable.file) as verifier:
        expected = pytest.approx(scores_of(verifier.predict(rows)), abs=1e-4)
        monkeypatch.setattr(ChildInProcess, "result", fragile)
        found = verifier.predict([*rows[:3], rows[0] | {"solution": "poison"}, *rows[3:]])
        assert found.pop(3) == {"row": 4, "rejected": "Killed."} and scores_of(found) == expected

        can_load = False  # That is no row's fault, so it must not turn into a reward of 0.
        with pytest.raises(sft.Failure, match="Killed"):
            verifier.reward(["Which?"], ["good"])
        can_load = True
        assert scores_of(verifier.predict(rows)) == expected


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("batches", [judge._as_trees, judge._as_padded])
def test_batches_hold_each_row_once_and_keep_to_the_budget(batches, seed):
    random = Random(seed)
    stems = [[7] * 9 + random.choices(range(50), k=random.randint(1, 40)) for _ in range(12)]
    prompts = [
        random.choice(stems) + random.choices(range(50), k=random.randint(0, 60)) for _ in range(50)
    ]
    cases = [judge.Case(torch.tensor(each).int().numpy(), [[1], [2]]) for each in prompts]
    budget, most = random.choice([60, 300, 5000]), random.choice([None, 1, 7])
    found = list(batches(cases, list(range(50)), budget, most))

    assert sorted(index for batch in found for index in batch) == list(range(50))
    for batch in found:
        path = judge.TreePath if batches is judge._as_trees else judge.PlainPath
        assert len(batch) <= (most or 50)
        assert len(batch) == 1 or path.cost([cases[i].sequences()[0] for i in batch]) <= budget


def test_a_model_that_is_partly_on_disk_gives_the_same_scores(new_stable, monkeypatch):
    stable = new_stable()
    stable.promote()
    examples, expected = validated(stable)
    monkeypatch.setattr("sft_core.host.hardware.host_memory", lambda: 120_000)
    with sft.load(stable.file) as verifier:
        found = verifier.predict(each.fields for each in examples)
        [offloaded] = stable.home.work("").glob("sft-*")

    assert scores_of(found) == pytest.approx(expected, abs=1e-4) and not offloaded.exists()
