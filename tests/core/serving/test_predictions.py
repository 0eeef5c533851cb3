"""What a loaded model answers, held to validation and to transformers."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import Template
from peft import AutoPeftModelForCausalLM
from scipy.special import expit
from transformers import AutoTokenizer

import sft
from sft_core.config.recipe import Request
from sft_core.data.example import Example
from sft_core.data.tables import HOLDOUT, read_rows
from sft_core.host.child import ChildDied
from sft_core.inference import losses
from sft_core.inference.engine import Engine
from sft_core.inference.interface import Losses
from sft_core.memory.budget import CPU
from sft_core.serving.locate import Locator
from sft_core.serving.predictor import Predictor
from sft_core.serving.service import ModelService
from tests.support.engines import ChildInProcess
from tests.support.rows import write_jsonl
from tests.support.verifiers import unlabelled, worded

READY_MADE = (
    "## Instruction:\nCheck {{ it }}.\n\n## Question:\n{}\n\n## Proposed Solution:\n{}\n\nWell?"
)


def validated(stable):
    """The held-out examples, and the score that validation gave each."""
    rows, scores = (
        read_rows(stable.prepared.balance.folder / HOLDOUT),
        stable.assessment.held_out.ours,
    )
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


OWN_WORDS = "Problem: {}\nAttempt: {}\nIs the attempt right?"
BOTH = ("{{ question }}", "{{ solution }}")


def in_own_words(rows):
    prompts = (OWN_WORDS.format(row["question"], row["solution"]) for row in rows)
    verdicts = (("No", "Yes")[row["label"]] for row in rows)
    return [{"prompt": p, "response": v} for p, v in zip(prompts, verdicts, strict=True)]


@pytest.mark.parametrize(
    "chat", ["qwen2_5", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mistral", None))]
)
def test_ready_made_prompts_of_no_known_form_need_a_template_that_writes_them(
    new_stable, model_folder, tmp_path, monkeypatch, chat
):
    stable = new_stable(in_own_words(worded(20)), base=model_folder(chat))
    run = stable.validate()
    row, whole = {"question": "Which?", "solution": "good"}, OWN_WORDS.format("Which?", "good")

    def loaded(template, source=stable.file, **options):
        overrides = {"data.prompt_template": template} if template else {}
        return sft.load(source, overrides=overrides, **options)

    with loaded(OWN_WORDS.format(*BOTH), run=run) as verifier:
        expected, found = scores_of(verifier.predict([{"prompt": whole}, row]))
        assert verifier.reward(["Which?"], ["good"]) == [found] == [pytest.approx(expected)]
    export = stable.promote(run=run).folder
    for template in ("", "{}\n{}", "Problem: {}\nAttempt: {}", OWN_WORDS.replace("?", "!")):
        with loaded(template.format(*BOTH)) as verifier:
            given, refused, apart = verifier.predict(
                [{"prompt": whole}, row, {"prompt": "Which?", "solution": "good"}]
            )
            with pytest.raises(sft.BadInput, match=r"data\.prompt_template does not write those"):
                verifier.reward(["Which?"], ["good"])
        assert given["score"] == pytest.approx(expected) and "exact words" in refused["rejected"]
        assert "`solution` is not in the row's prompt" in apart["rejected"]

    with loaded(OWN_WORDS.format(*BOTH), export) as verifier:
        assert scores_of(verifier.predict([row])) == [pytest.approx(expected)]
    monkeypatch.setenv("SFT_HOME", str(tmp_path / "elsewhere"))
    with loaded(OWN_WORDS.format(*BOTH), export) as verifier:
        assert "cannot be checked" in verifier.predict([row])[0]["rejected"]


def test_an_export_carries_the_template_that_writes_its_ready_made_prompts(
    new_stable, tmp_path, monkeypatch
):
    data = {"prompt_template": OWN_WORDS.format(*BOTH)}
    export = new_stable(in_own_words(worded(20)), data=data).promote().folder
    monkeypatch.setenv("SFT_HOME", str(tmp_path / "elsewhere"))
    rows = [
        {"question": "Which?", "solution": "good"},
        {"prompt": OWN_WORDS.format("Which?", "good")},
    ]
    with sft.load(export) as verifier:
        apart, whole = scores_of(verifier.predict(rows))

    assert apart == pytest.approx(whole)


def test_a_row_that_is_not_in_the_trained_prompt_is_refused(new_stable, tmp_path):
    stable = new_stable(data={"prompt_template": OWN_WORDS.format(*BOTH)})
    stable.promote()
    turns = [{"role": "user", "content": "Which?"}, {"role": "assistant", "content": "good"}]
    rows = [
        {"prompt": "Which?", "solution": "good"},
        {"prompt": "Is it 4?", "solution": "4"},
        {"prompt": "Which?", "completion": "good"},
        {"instruction": "Which?", "output": "good"},
        {"prompt": "Which? good"},
        {"prompt": READY_MADE.format("Which?", "good")},
        {"messages": turns[:1]},
        {"prompt": turns[:1], "completion": turns[1:]},
        {"statement": "It is good."},
    ]
    row = {"question": "Which?", "solution": "good"}
    whole = Template(stable.recipe.data.prompt_template).render(row)
    with sft.load(stable.file) as verifier:
        found = verifier.predict(rows)
        own, graded = scores_of(verifier.predict([{"prompt": whole}, row]))

    assert [each for each in found if "a `question`" not in each.get("rejected", "")] == []
    assert own == pytest.approx(graded, abs=1e-4)
    with pytest.raises(sft.BadInput, match="a `question`"):
        sft.predict(stable.file, write_jsonl(tmp_path / "asked.jsonl", rows[:1]))


def test_a_huge_row_is_refused_without_being_tokenized(new_stable, monkeypatch):
    stable = new_stable()
    stable.promote()
    with sft.load(stable.file) as verifier:
        encoder = verifier._service._replicas.members[0]._child.engine.prepared._encoder
        real, seen = encoder.tokenizer, []
        counting = SimpleNamespace(encode=lambda text: seen.append(text) or real.encode(text))
        monkeypatch.setattr(encoder, "tokenizer", counting)
        monkeypatch.setattr(encoder, "_encode", lambda texts: seen.extend(texts) or [])
        [found] = verifier.predict([{"question": "Which?", "solution": "good " * 780_000}])

    assert "too long" in found["rejected"] and 0 < len("".join(seen)) < 100_000


def test_a_text_with_no_solution_is_never_the_best(new_stable, monkeypatch):
    stable = new_stable()
    stable.promote()
    solutions = [r"\boxed{}", "<think>good", "4"]

    def prefers_long_rows(_engine, rows, **_):
        return Losses([np.array([0.0, -len(row[0].ids) / 100]) for row in rows], 0)

    with sft.load(stable.file) as verifier:
        monkeypatch.setattr(Engine, "losses", prefers_long_rows)
        [best] = verifier.predict([{"question": "Q", "solution": s} for s in solutions], best=True)

    assert best["input"]["solution"] == "4"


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
        [graded] = model.predict([{"question": "Which?", "solution": "good"}])

    assert scores_of(found) == pytest.approx(expected, abs=1e-4)
    assert "score" not in three and list(three["probabilities"]) == ["good", "bad", "world"]
    assert "Give it a `statement`" in graded["rejected"]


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


def test_out_of_memory_splits_the_batch_and_a_row_that_fits_nowhere_fails_its_call(
    new_stable, monkeypatch
):
    stable = new_stable()
    stable.promote()
    rows, real = unlabelled(worded(8, seed=2)), losses._summed_losses

    def short_of_memory(path, sequences, in_float32):
        if path.cost(sequences) > 300:
            torch.empty(1 << 60, dtype=torch.uint8)
        return real(path, sequences, in_float32)

    with sft.load(stable.file) as verifier:
        expected = scores_of(verifier.predict(rows))
        monkeypatch.setattr(losses, "_summed_losses", short_of_memory)
        long = rows[0] | {"solution": "good " * 400}
        with pytest.raises(sft.Failure, match="Out of memory"):
            verifier.reward(["Which?"] * 2, ["good", long["solution"]])
        with pytest.raises(sft.Failure, match="Out of memory"):
            verifier.predict([*rows, long])
        assert scores_of(verifier.predict(rows)) == pytest.approx(expected, abs=1e-4)


def test_on_a_gpu_the_peak_is_reached_at_load_and_a_lack_of_memory_is_told_then(
    new_stable, monkeypatch
):
    stable = new_stable(data={"max_length": 700})
    stable.promote()
    real, costs, room = losses._summed_losses, [], 10_000

    def measured(path, sequences, in_float32):
        costs.append((path.cost(sequences), max(len(each.ids) for each in sequences)))
        if costs[-1][0] > room:
            raise torch.OutOfMemoryError
        return real(path, sequences, in_float32)

    with ModelService(Locator(Request(recipe=str(stable.file))), "library") as service:
        load = service.served.load._replace(reserves_memory=True)
        (engine := Engine()).use(load.spec)
        monkeypatch.setattr(losses, "_summed_losses", measured)
        Predictor(engine, load)
        assert max(length for _, length in costs) == 700
        assert max(cost for cost, _ in costs) > CPU.enough_tokens - 700
        room = 600
        with pytest.raises(sft.Failure, match="cannot score a row of 700 tokens"):
            Predictor(engine, load)


def test_a_row_that_kills_the_process_fails_its_own_call_alone(new_stable, monkeypatch):
    stable = new_stable()
    stable.promote()
    rows, real, can_load = unlabelled(worded(2, seed=2)), ChildInProcess.result, True
    deaths = []

    def fragile(child, stall_minutes=None):
        is_poisoned = any(
            "poison" in each.body for each in getattr(child.arguments[0], "batch", ())
        )
        if is_poisoned or not can_load:
            deaths.append(child)
            raise ChildDied("Killed.")
        return real(child)

    with sft.load(stable.file) as verifier:
        expected = pytest.approx(scores_of(verifier.predict(rows)), abs=1e-4)
        monkeypatch.setattr(ChildInProcess, "result", fragile)
        service, poison = verifier._service, rows[0] | {"solution": "poison"}
        with service._batcher._changed:  # So that they share a batch.
            calls = ([poison], rows)
            lost, spared = (service.submit([*service.served.reader.of_records(c)]) for c in calls)
        assert isinstance(lost.exception(), ChildDied) and scores_of(spared.result()) == expected

        deaths.clear()
        with pytest.raises(sft.Failure, match="Killed"):
            verifier.reward(["Which?"] * 64, ["poison"] * 64)
        assert len(deaths) < 12  # Not two for each row.

        can_load = False
        with pytest.raises(sft.Failure, match="Killed"):
            verifier.reward(["Which?"], ["good"])
        can_load = True
        assert scores_of(verifier.predict(rows)) == expected


def test_a_model_that_is_partly_on_disk_gives_the_same_scores(new_stable, monkeypatch):
    stable = new_stable()
    stable.promote()
    examples, expected = validated(stable)
    monkeypatch.setattr("sft_core.host.hardware.host_memory", lambda: 120_000)
    with sft.load(stable.file) as verifier:
        found = verifier.predict(each.fields for each in examples)
        [offloaded] = stable.home.work("").glob("sft-*")

    assert scores_of(found) == pytest.approx(expected, abs=1e-4) and not offloaded.exists()
