"""Prompts, responses and commands that would be taken otherwise than their author meant."""

import pytest

from sft_core.base.errors import BadInput
from sft_core.config.recipe import Request, resolve
from sft_core.config.settings.data import SampleSettings
from sft_core.store.models import StoredRecipe

REDIRECTED = SampleSettings(models=("a/b",), serve="run.sh {port} > log")


def recipe_with(**data):
    return resolve(Request(recipe="cot-verify", overrides={"data": data})).recipe


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"responses": ["No: {{ label }}", "Yes"]}, r"has '\{\{ label \}\}'.*no template"),
        ({"responses": ["No", "Yes{% if a %}!{% endif %}"]}, "no template"),
        ({"responses": ["No, it is {answer}.", "Yes"]}, "no template"),
        ({"responses": ["Yes, it is.", "No."]}, "Swap the two"),
        ({"prompt_template": "{{ question }}\n{solution}"}, r"two braces: \{\{ solution \}\}"),
        ({"sample": REDIRECTED.model_dump(mode="json")}, "not run by a shell"),
    ],
)
def test_it_is_refused_but_a_model_that_was_stored_with_it_still_opens(data, message):
    with pytest.raises(BadInput, match=message):
        recipe_with(**data)

    stored = recipe_with().model_dump(mode="json")
    stored["data"] |= data
    assert StoredRecipe(stored).settings().model_dump(mode="json") == stored


@pytest.mark.parametrize(
    "data",
    [
        {"responses": [r"No \boxed{no} \frac{ab}{cd}", 'Yes {"verdict": {"right": true}}']},
        {"responses": ["Yes", "No"], "prompt_template": "{{question}} {{solution}} Any error?"},
    ],
)
def test_braces_that_are_text_and_a_prompt_that_asks_the_opposite_are_allowed(data):
    assert list(recipe_with(**data).data.responses) == data["responses"]
