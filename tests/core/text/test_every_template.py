"""Under every template that TRL ships, a row is trained as the template writes it, or refused."""

from collections import Counter
from itertools import groupby

import pytest

from sft_core.base.errors import Unusable
from sft_core.data.file_rows import FileRows
from sft_core.data.row_stats import kind_of
from sft_core.data.source import Source
from sft_core.pipeline.lazy_steps import streamed
from tests.support.oracle import Oracle
from tests.support.pipeline import recipe_of
from tests.support.rows import write_jsonl
from tests.support.templates import NAMES, save_tokenizer, stops_of
from tests.support.turns import TOOL, answer, call, result, system, user

ASKED, RAIN = user("Is it wet in Oslo?"), answer("It rains there.")
CHAT = [user("Spell 3."), answer("Three, in letters."), user("And 8?"), answer("Eight, likewise.")]
ROWS = {
    "plain": {"messages": CHAT[:2]},
    "multi-turn": {"messages": CHAT},
    "system": {"messages": [system("Keep it short."), *CHAT]},
    "reasoning": {"messages": [CHAT[0], CHAT[1] | {"reasoning_content": "Count up."}]},
    "reasoning twice": {
        "messages": [
            *(CHAT[0], CHAT[1] | {"reasoning_content": "Count up."}),
            *(CHAT[2], CHAT[3] | {"reasoning_content": "Count on."}),
        ]
    },
    "call": {"messages": [ASKED, call("Bergen"), result(), RAIN], "tools": [TOOL]},
    "call, no tools": {"messages": [ASKED, call("Bergen"), result(), RAIN]},
    "two calls": {"messages": [ASKED, call("Bergen", "Tromso")], "tools": [TOOL]},
    "text and call": {
        "messages": [ASKED, call("Bergen") | {"content": "One moment."}, result(), RAIN],
        "tools": [TOOL],
    },
    "reasoning and call": {
        "messages": [
            *(ASKED, call("Bergen") | {"reasoning_content": "Look it up."}),
            *(result(), RAIN | {"reasoning_content": "So it is wet."}),
        ],
        "tools": [TOOL],
    },
}


def turns_of(tokenizer, encoded):
    """For each run of labels: the text before it, and its own."""
    for ids, labels in ((each.ids, each.labels) for each in encoded.sequences):
        for trained, run in groupby(range(len(ids)), lambda at: labels[at] != -100):  # noqa: B023
            if trained:
                start, *_, last = run
                yield tokenizer.decode(ids[:start]), tokenizer.decode(ids[start : last + 1])


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """By template and row: `right`, the reason for a refusal that is borne out, or the faults."""
    folder = tmp_path_factory.mktemp("templates")
    file = write_jsonl(folder / "rows.jsonl", ROWS.values())
    recipe = recipe_of("chat", folder, file, data={"train_on": "response", "max_length": None})
    recipe = recipe.but(model=recipe.model.but(name="T"))
    rows, found = list(FileRows(Source.of(recipe.data), (file.name, file, "train"), 0)), {}
    for name in NAMES:
        tokenizer = save_tokenizer(name, folder)
        results = streamed(recipe, folder, rows)
        for kind, (_, encoded) in zip(ROWS, results, strict=True):
            found[name, kind] = judged(Oracle(tokenizer, stops_of(name), ROWS[kind]), encoded)
    return found


def judged(oracle, encoded):
    if isinstance(encoded, Unusable):
        if all(map(oracle.has_no_room, oracle.forms())):
            return kind_of(str(encoded))
        return [f"refused, though the template takes it: {encoded}"]
    turns, faults = list(turns_of(oracle.tokenizer, encoded)), []
    for form in oracle.forms():
        if not (own := oracle.faults(form, turns)):
            return "right"
        faults = faults or own
    if not faults and "tools" not in oracle.row and oracle.restores_reasoning(turns):
        return "right"
    return faults or [f"trained, though the template drops a part of it: {turns}"]


@pytest.mark.parametrize("kind", ROWS)
def test_no_row_is_wrong_in_silence_or_refused_without_cause(outcomes, kind):
    own = {name: outcomes[name, kind] for name in NAMES}
    print(kind, Counter(each for each in own.values() if isinstance(each, str)))

    assert {name: faults for name, faults in own.items() if isinstance(faults, list)} == {}


@pytest.mark.parametrize("kind", ["plain", "multi-turn"])
def test_every_template_is_right_on_a_plain_conversation(outcomes, kind):
    assert len(NAMES) >= 180
    assert [name for name in NAMES if outcomes[name, kind] != "right"] == []


def test_the_oracle_finds_an_answer_in_the_think_block_and_a_wrong_end(tmp_path):
    oracle = Oracle(save_tokenizer("qwen3_5_think", tmp_path), ("<|im_end|>",), ROWS["plain"])
    form = next(oracle.forms())
    prompt, text = oracle.render(form[:1], add_generation_prompt=True), CHAT[1]["content"]

    assert oracle.faults(form, [(prompt, f"\n</think>\n\n{text}<|im_end|>")]) == []
    assert oracle.faults(form, [(prompt, f"{text}\n</think><|im_end|>")])
    assert oracle.faults(form, [(prompt, f"\n</think>\n\n{text}<|im_end|>\n")])
