"""A model's chat template, compiled as transformers compiles it, with one set of options."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from jinja2.meta import find_undeclared_variables

from sft_core.base.errors import BadInput, Unusable
from sft_core.data.example import Message
from sft_core.data.expressions.jinja import with_flat_globals
from sft_core.text.profile import Profile

Tools = list[dict[str, Any]] | None

# Some templates write today's date. The same row must give the same ids on any date.
TODAY = datetime(2025, 1, 1)


def variables_read_by(profile: Profile) -> set[str]:
    """The names that a model's chat templates take from their caller."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    parse = _compile_jinja_template("").environment.parse
    sources = filter(None, (profile.chat_template, profile.tools_template))
    return {name for source in sources for name in find_undeclared_variables(parse(source))}


class ChatTemplate:
    def __init__(self, profile: Profile, model_name: str, options: Mapping[str, Any]) -> None:
        # The public `render_jinja_template` copies every message before each rendering.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        self.name = f"the chat template of {model_name}"
        source = profile.chat_template or ""
        self.code = re.sub(r"\{#.*?#\}", "", source, flags=re.DOTALL)
        """The template's source, without its comments."""
        switch = re.search(r"enable_thinking|(?<![\w.])thinking(?= is (not )?defined)", self.code)
        self.thinking_switch = switch and switch[0]
        """The option that turns thinking on, if it has one."""
        self._variables = {
            **profile.named_tokens,
            "documents": None,
            "strftime_now": TODAY.strftime,
            **options,
        }
        try:
            self._plain, self._with_tools = (
                with_flat_globals(_compile_jinja_template(each))
                for each in (source, profile.tools_template or source)
            )
        except Exception as error:
            raise BadInput(f"model.chat_template: {self.name} cannot be used: {error}") from None

    def render(
        self, messages: Sequence[Message], tools: Tools = None, add_generation_prompt: bool = False
    ) -> str:
        try:
            return (self._with_tools if tools else self._plain).render(
                self._variables,
                messages=messages,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:
            raise Unusable(f"{self.name} refuses the row: {error}") from None
