"""A solution's steps as turns: under every template that TRL ships, and in the loss."""

from contextlib import closing

import numpy as np
import pytest
import torch

from sft_core.data.example import Example
from sft_core.model.paths import PlainPath, TreePath
from sft_core.text.encoding import Encoder, TokenizeSettings
from sft_core.text.profile import Profile
from sft_core.text.rendering import Renderer, TemplateSettings
from sft_core.text.token_rows import Tokens
from tests.support.models import tiny_model
from tests.support.oracle import Oracle
from tests.support.pipeline import recipe_of
from tests.support.templates import NAMES, save_tokenizer
from tests.support.turns import answer, user

STEPS = ["First one", "Second\n\none", "Third one"]
FLAWED = Example(
    kind="graded", fields={"question": "Why?"}, steps=STEPS, first_error=1, label=0, group=""
)


@pytest.fixture(scope="module")
def recipe():
    return recipe_of("step-verify", "any/model", "rows.json")


@pytest.mark.parametrize("name", NAMES)
def test_each_step_is_trained_and_scored_after_the_prompt_that_a_server_would_write(
    recipe, name, tmp_path
):
    tokenizer = save_tokenizer(name, tmp_path)
    settings, profile = TemplateSettings.of(recipe), Profile.read(tmp_path)
    rendered = [
        Renderer(settings.but(rows_text_only=to_score), profile, name).render(FLAWED)
        for to_score in (None, True)
    ]
    trained, scored = Encoder(TokenizeSettings.of(recipe.data), tmp_path).encode(rendered, [0, 0])
    turns = [user(f"Why?\n\n{STEPS[0]}"), answer("+"), user(STEPS[1]), answer("+"), user(STEPS[2])]
    oracle = Oracle(tokenizer, (), {"messages": [*turns, answer("+")]})
    form = next(oracle.forms())
    expected = [oracle.render(form[:end], add_generation_prompt=True) for end in (1, 3, 5)]
    spans = [(ids[:a], ids[a:b]) for ids, own in trained.sequences for a, b in dict.fromkeys(own)]

    assert list(map(tokenizer.decode, scored.prompts)) == expected
    assert [prompt for prompt, _ in spans] == scored.prompts[:2]
    for (_, response), choice in zip(spans, scored.choices[::-1], strict=True):
        assert response[: len(choice)] == choice
    assert [tokenizer.decode(each)[-1] for each in scored.choices] == ["-", "+"]


@pytest.mark.parametrize("kind", [PlainPath, TreePath])
def test_a_span_that_is_listed_three_times_has_three_times_the_gradient(kind):
    model, ids = tiny_model("llama"), np.arange(3, 23)
    logits = model(torch.tensor(ids[None])).logits[0]
    losses = torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(ids[1:]), reduction="none")
    expected = torch.autograd.grad(losses[5:7].sum() + 3 * losses[17:].sum(), model.parameters())
    with closing(kind(model)) as path:
        path.summed_loss([Tokens.spanning(ids, [(6, 8), *[(18, 20)] * 3])]).backward()

    for found, wanted in zip(model.parameters(), expected, strict=True):
        torch.testing.assert_close(found.grad, wanted, atol=1e-4, rtol=1e-4)
