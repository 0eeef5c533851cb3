"""`sft chat`: the prompt, and answers that appear as they are written."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.live import Live
from rich.table import Column, Table

from deployments.terminal import err, out, print_error, say
from sft_core.base.errors import BadInput
from sft_core.reports.terminal import plain
from sft_core.serving.conversation import Conversation

_HELP = (
    "End a line with \\ to go on in the next. /clear starts again, Ctrl-C stops an answer, and "
    "/exit or Ctrl-D leaves."
)

OnText = Callable[[str, str], object]


def chat(conversation: Conversation) -> None:
    """With its input from a pipe, each line is a turn, and a turn that fails ends it."""
    if is_typed := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # It gives `input` its history and editing.
        say(f"Talking to {' and '.join(conversation.speakers)}. {_HELP}", "dim", err)
    for text in _turns(is_typed):
        if text.strip() == "/clear":
            conversation.clear()
            continue
        try:
            _answer(conversation, text)
        except BadInput as error:
            if not is_typed:
                raise
            print_error(f"{error} If an earlier turn is the cause, /clear.")
        except KeyboardInterrupt:
            if not is_typed:
                raise
            say("Stopped. The conversation goes on without that turn.", "dim", err)


def _turns(is_typed: bool) -> Iterator[str]:
    lines: list[str] = []
    while True:
        try:
            line = input(("… " if lines else "\n› ") * is_typed)
        except EOFError:
            return
        except KeyboardInterrupt:
            if not is_typed:
                raise
            lines = []
            continue
        if line.endswith("\\"):
            lines.append(line[:-1])
            continue
        text, lines = "\n".join([*lines, line]), []
        if text.strip() in ("/exit", "/quit"):
            return
        if text.strip():
            yield text


def _answer(conversation: Conversation, text: str) -> None:
    names = conversation.speakers
    showing = _in_columns if len(names) > 1 and out.is_terminal else _in_turn
    with showing(names) as on_text:
        answers = conversation.say(text, on_text)
    for name, answer in answers.items():
        if answer["cut_off"]:
            say(f"{name} was cut off at {answer['tokens']:,} tokens.", "yellow", err)


@contextmanager
def _in_turn(names: list[str]) -> Iterator[OnText]:
    begun: list[str] = []

    def write(name: str, piece: str) -> None:
        if len(names) > 1 and name not in begun:
            say("\n" * len(begun) + f"{name}:", "bold")
            begun.append(name)
        out.print(plain(piece), end="", soft_wrap=True)

    try:
        yield write
    finally:
        out.print()


@contextmanager
def _in_columns(names: list[str]) -> Iterator[OnText]:
    texts = dict.fromkeys(names, "")

    def columns() -> Table:
        headings = (Column(plain(name), ratio=1, overflow="fold") for name in names)
        # The terminal's own ^C must fit on the last line, or a line would be drawn twice.
        table = Table(*headings, box=None, width=out.width - 3, padding=(0, 3, 0, 0))
        table.add_row(*map(plain, texts.values()))
        return table

    with Live(get_renderable=columns, console=out, refresh_per_second=10):
        yield lambda name, piece: texts.update({name: texts[name] + piece})
