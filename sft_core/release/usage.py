"""The model card's example: Python that does not need sft, and answers as `sft predict` does."""

import re
from pathlib import Path

from jinja2 import Environment

from sft_core.base.errors import Unusable
from sft_core.data.example import Example, exchange
from sft_core.data.expressions.prompt_template import variables_of
from sft_core.data.formats.statements import DEFAULT_CHOICES
from sft_core.host.hardware import precision_for
from sft_core.store.models import ModelRecord
from sft_core.text.chat_template import TODAY
from sft_core.text.encoding import Encoder, TokenizeSettings
from sft_core.text.endings import end_ids
from sft_core.text.profile import Profile
from sft_core.text.rendering import (
    UNTEMPLATED_KINDS,
    Renderer,
    TemplateSettings,
    separator_for,
    verdicts_of,
)

MAX_NEW_TOKENS = 256
CAUSAL_LM = "AutoModelForCausalLM"

# transformers passes no function to a template, so a macro stands in for its clock.
_DATE = re.compile(r"""strftime_now\(\s*['"]([^'"]*)['"]""")
_TEXTS = {
    "question": "What is 7 + 5?",
    "solution": "7 + 5 = 12. The answer is 12.",
    "statement": "Statement: Paris is in France. True or false?",
    "prompt": "What is 7 + 5?",
    "text": "The sum of 7 and 5 is",
}


def usage_example(
    model: ModelRecord, tokenizer: Path, repo: str, is_adapter: bool, loader: str = CAUSAL_LM
) -> str:
    """`loader` is the class of transformers that loads a whole model."""
    recipe, kind, profile = model.recipe, model.form.kind, Profile.read(tokenizer)
    names = variables_of(recipe.data.prompt_template) if kind == "graded" else ()
    names = names or (kind if kind in UNTEMPLATED_KINDS else "prompt",)
    row = {name: _TEXTS.get(name, "...") for name in names}
    if frame := model.form.frame:
        row["prompt"] = frame.around(_TEXTS["question"], _TEXTS["solution"])
    # Whatever a user wrote goes in through `repr`, so it stays text.
    jinja = Environment(trim_blocks=True)
    jinja.filters["repr"] = repr
    return jinja.from_string(Path(__file__).with_suffix(".jinja").read_text()).render(
        repo=repo,
        is_adapter=is_adapter,
        loader="AutoPeftModelForCausalLM" if is_adapter else loader,
        dtype=precision_for(recipe),
        quantized=is_adapter and recipe.model.quantize,
        trust=recipe.model.trust_remote_code,
        row=row,
        prompt_template=recipe.data.prompt_template if kind == "graded" else None,
        templated=profile.chat_template and kind not in UNTEMPLATED_KINDS,
        options=recipe.model.template_options,
        dates={form: TODAY.strftime(form) for form in _DATE.findall(profile.chat_template or "")},
        date_macro="{% macro strftime_now(form) %}{{ dates[form] }}{% endmacro %}",
        separator=separator_for(kind),
        first_ids=list(profile.first_ids),
        choices=_choices(model, tokenizer) if model.form.labelled else None,
        end_ids=end_ids(tokenizer),
        max_new_tokens=MAX_NEW_TOKENS,
    )


def _choices(model: ModelRecord, tokenizer: Path) -> dict[str, list[int]]:
    """The ids that follow a prompt under each label, by the code that validation used."""
    data, is_statement = model.recipe.data, model.form.kind == "statement"
    words = DEFAULT_CHOICES if is_statement else model.form.verdicts or verdicts_of(data.responses)
    example = Example(
        kind="statement" if is_statement else "pair",
        messages=exchange("Q", words[0]),
        choices=list(words),
        label=0,
        group="",
    )
    renderer = Renderer(TemplateSettings.of(model.recipe), Profile.read(tokenizer), model.base.name)
    settings = TokenizeSettings.of(data).but(max_length=None)
    rendered = [renderer.render(example)]
    [encoded] = Encoder(settings, tokenizer).encode(rendered, [0])
    if isinstance(encoded, Unusable):  # The default choices, which these rows did not use.
        [encoded] = Encoder(settings.but(train_on="response"), tokenizer).encode(rendered, [0])
    assert not isinstance(encoded, Unusable)
    return {word.strip(): ids for word, ids in zip(words, encoded.choices, strict=True)}
