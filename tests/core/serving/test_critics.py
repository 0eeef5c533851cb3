"""A critic: its score beside transformers', its votes, and a critique that is cut off."""

import json
import re

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

import sft
from sft_core.config.recipe import Request, resolve
from sft_core.data.tables import HOLDOUT, TRAINING, read_rows
from sft_core.evaluation.row_lists import quoted_rows
from sft_core.inference.engine import Engine
from sft_core.objectives import objective_of
from sft_core.objectives.base import EncodedQuery, Generated
from sft_core.objectives.critic import ASK
from sft_core.pipeline.lazy_steps import LazySteps
from sft_core.release.card import usage_example
from sft_core.reports import markdown
from sft_core.sampling.critiques import CritiqueStats
from sft_core.text.token_rows import TokenRows
from tests.support.engines import children_in_process
from tests.support.rows import write_jsonl
from tests.support.steps import blatant, chance_of_the_second, critiqued, stepwise
from tests.support.verifiers import Stable

CRITIC = {"extends": "critic", "data": {"critiques": None}}


@pytest.fixture(scope="module", params=["qwen2_5"])
def trained(request, tmp_path_factory, model_folder):
    folder, base = tmp_path_factory.mktemp("critic"), model_folder(request.param)
    with children_in_process():
        stable = Stable(folder, base, critiqued(blatant(90)), **CRITIC)
        stable.export = stable.promote(steps=80).folder
    return stable


@pytest.fixture
def stable(trained, monkeypatch, in_process):
    monkeypatch.setenv("SFT_HOME", str(trained.home.root))
    return trained


@pytest.fixture
def written(monkeypatch):
    """The prompts that any engine is asked to continue."""
    prompts, generate = [], Engine.generate
    monkeypatch.setattr(Engine, "generate", lambda *it: prompts.extend(it[1]) or generate(*it))
    return prompts


def held_out(stable):
    rows = list(read_rows(stable.prepared.balance.folder / HOLDOUT))
    return rows, [row.example.fields for row in rows]


def by_transformers(model, tokenizer, question, solution):
    turns = [{"role": "user", "content": f"{ASK}{question}\n{solution}"}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    ids = torch.tensor([tokenizer.encode(prompt, add_special_tokens=False)])
    greedy = {"max_new_tokens": 100, "do_sample": False, "eos_token_id": tokenizer.eos_token_id}
    output = model.generate(input_ids=ids, **greedy)[0, ids.shape[1] :]
    start = tokenizer.decode(output).rpartition("Verdict:")[0]
    endings = [f"{start}Verdict: {word}" for word in ("No", "Yes")]
    return start, len(output), chance_of_the_second(model, tokenizer, prompt, endings)


@pytest.mark.parametrize(
    "trained",
    [
        "qwen2_5",
        "deepseek_r1_distill",
        *(pytest.param(it, marks=pytest.mark.slow) for it in ("qwen3", "mistral")),
    ],
    indirect=True,
)
def test_the_score_is_the_probability_of_yes_after_its_own_critique(stable, capsys):
    model = AutoPeftModelForCausalLM.from_pretrained(stable.export).eval()
    tokenizer, (rows, asked) = AutoTokenizer.from_pretrained(stable.export), held_out(stable)
    found, validated = sft.predict(stable.file, asked), stable.assessment.held_out.ours
    candidate = stable.validation.candidate
    capsys.readouterr()
    exec(usage_example(candidate, candidate.tokenizer.path, str(stable.export), True), {})
    printed = eval(capsys.readouterr().out.splitlines()[-1])["Yes"]
    cards = objective_of(candidate).card_row(candidate.form, candidate.recipe.data)

    for row, each in list(zip(asked, found, strict=True))[:6]:
        start, tokens, chance = by_transformers(model, tokenizer, **row)
        assert each["critique"] and each["critique"] in start and each["tokens"] == tokens
        assert each["score"] == pytest.approx(chance, abs=1e-4) and not each["cut_off"]
    assert [it["score"] for it in found] == pytest.approx(
        [validated.predicted_score[row.id] for row in rows], abs=1e-4
    )
    assert printed == pytest.approx(by_transformers(model, tokenizer, **cards)[2], abs=1e-4)
    assert stable.validation.metrics["accuracy"] > 0.9 and stable.validation.decision.promoted


def test_the_report_has_the_tokens_of_each_verdict_and_critiques_to_read(stable):
    found, model = stable.assessment, stable.validation.candidate
    tokens = [each["tokens"] for each in sft.predict(stable.file, held_out(stable)[1])]
    tables = found.held_out.objective.tables(found.held_out.ours, model.form, model.recipe.data)
    text = markdown.render([*tables, *quoted_rows(found.held_out, found.table)])

    assert found.metrics["tokens_per_verdict"] == pytest.approx(np.mean(tokens))
    assert re.search(r"(?s)Tokens for each verdict.*\| No \|.*\| Yes \|", text)
    assert "critique: bad answer" in text and "probes.junk" in found.metrics


def test_a_critique_that_is_cut_off_earns_nothing_and_is_never_accepted(stable):
    right = blatant(1)[0]
    with sft.load(stable.file) as critic:
        [whole], [cut] = (critic.predict([right], max_new_tokens=it) for it in (None, 3))
    with sft.load(stable.file, overrides={"validation.critique_tokens": 3}) as hasty:
        rewards = hasty.reward([right["question"]], [right["solution"]])

    assert (whole["verdict"], whole["accept"], rewards) == ("Yes", True, [0])
    assert [cut[n] for n in ("score", "verdict", "cut_off", "accept")] == [0, "No", True, False]


def test_votes_are_the_mean_over_critiques_and_depend_on_no_other_row(stable):
    rows = held_out(stable)[1][:4]
    with sft.load(stable.file, overrides={"validation.votes": 5}) as critic:
        found, [alone] = critic.predict(rows), critic.predict(rows[2:3])
    votes = found[2]["critiques"]

    assert found[2]["score"] == pytest.approx(np.mean([each["score"] for each in votes]))
    assert found[2]["tokens"] == sum(each["tokens"] for each in votes) and len(votes) == 5
    assert [it["critique"] for it in alone["critiques"]] == [it["critique"] for it in votes]
    assert len({each["critique"] for own in found for each in own["critiques"]}) > 2


def test_a_verdict_that_the_critique_only_quotes_is_not_the_one_that_is_scored(stable):
    quoted = 'It ends in "Verdict: Yes" which proves nothing'

    class Quoting:
        def generate(self, *_):
            return [Generated(it, 9, False) for it in (quoted, f"{quoted}\n\nVerdict: No")]

        def choosing(self, query, texts):
            return query._replace(choices=texts)

        def log_likelihoods(self, queries):
            self.asked = [each.choices[1] for each in queries]
            return [np.zeros(2)] * len(queries)

    model, candidate = Quoting(), stable.validation.candidate
    queries = [EncodedQuery(None, [], [])] * 2
    objective_of(candidate).answer(model, queries, candidate.form, candidate.recipe)

    assert model.asked == [f"{quoted}\n\nVerdict: Yes"] * 2


def test_a_model_writes_its_critique_of_a_row_once(stable, written):
    first = sft.evaluate(stable.file)
    assert not written and first.metrics["accuracy"] > 0.9

    file = stable.folder / "more.jsonl"
    for rows in (blatant(3, 1000), blatant(5, 1000)):
        file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        sft.evaluate(stable.file, on=file)

    assert len({prompt.key for prompt in written}) == len(written) > 10


def test_the_champion_teaches_the_next_round_in_the_prompt_that_it_was_trained_on(stable, written):
    file = write_jsonl(stable.folder / "new.jsonl", blatant(20, 2000))
    teachers = {"models": "champion:mine", "samples": 2, "temperature": 0.3, "max_tokens": 40}
    request = Request(
        recipe=str(stable.file), data=str(file), overrides={"data": {"critiques": teachers}}
    )
    steps = LazySteps(stable.home, resolve(request), lambda work: work.do(stable.home))
    rows = list(read_rows(steps["balance"].folder / TRAINING))
    outcomes, tokens = (
        CritiqueStats.of(steps["grade"].critiques).outcomes,
        TokenRows(steps["tokenize"].folder / "train"),
    )
    trained = {
        tuple(ids[: targets[0]]) for n in range(len(tokens)) for ids, targets in tokens.sequences(n)
    }

    assert outcomes["kept"] > outcomes.total() / 2 and trained <= {tuple(it.ids) for it in written}
    assert {"good answer", "bad answer"} <= {row.example.critique for row in rows}


@pytest.mark.parametrize("in_steps", [True, False])
def test_a_solution_is_numbered_for_a_critic_only_if_those_that_it_learnt_from_were(
    new_stable, written, in_steps
):
    rows = [it | {"label": it.pop("first_error") < 0} for it in stepwise(8)]
    rows = rows if in_steps else [it | {"solution": "\n\n".join(it.pop("steps"))} for it in rows]
    stable = new_stable(critiqued(rows), **CRITIC, validation={"critique_tokens": 2})
    tokenizer = AutoTokenizer.from_pretrained(stable.promote().folder)
    asked = [{"question": "Q", "solution": "a\n\nb"}, {"question": "R", "steps": ["a", "b"]}]
    sft.predict(stable.file, asked[:1])
    sft.predict(stable.file, asked[1:])

    assert {"Step 1:" in tokenizer.decode(prompt.ids) for prompt in written} == {in_steps}
