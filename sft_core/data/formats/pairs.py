"""One prompt and one response: `prompt`/`response`, `prompt`/`completion`, and Alpaca."""

from sft_core.data.example import Example, exchange
from sft_core.data.formats.cells import Cells, as_text
from sft_core.data.formats.conversations import conversation_of
from sft_core.errors import Unusable

SOLUTION_HEADING = "## Proposed Solution:"


def read_pair(cells: Cells) -> Example:
    if isinstance(cells.get("prompt"), list):  # TRL's conversational prompt and completion
        answer = cells.get("response")
        turns = answer if isinstance(answer, list) else exchange("", cells.text("response"))[1:]
        return conversation_of([*cells.get("prompt"), *turns], cells)
    prompt = cells.text("prompt")
    if cells.items("tools"):
        return conversation_of(exchange(prompt, cells.text("response")), cells)
    return Example(
        kind="pair",
        messages=exchange(prompt, cells.text("response"), cells.text("system", required=False)),
        group=prompt.rpartition(SOLUTION_HEADING)[0] or prompt,
    )


def read_alpaca(cells: Cells) -> Example:
    parts = (cells.text("instruction"), cells.text("input", required=False))
    prompt = "\n\n".join(part for part in parts if part)
    messages = exchange(prompt, cells.text("output"), cells.text("system", required=False))
    history = cells.items("history")
    for earlier in history:
        if not isinstance(earlier, list | tuple) or len(earlier) != 2:
            raise Unusable("the history is not a list of [prompt, response] pairs")
        messages[-2:-2] = exchange(as_text(earlier[0], "history"), as_text(earlier[1], "history"))
    return Example(
        kind="conversation" if history else "instruction", messages=messages, group=prompt
    )
