"""Talking to a chat model: one answer as it is written, and the conversation of `sft chat`."""

import secrets
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from queue import SimpleQueue
from typing import Any

from sft_core.base.errors import BadInput
from sft_core.data.example import Message
from sft_core.objectives import objective_of
from sft_core.objectives.base import Prediction, SamplingOptions
from sft_core.serving.locate import Locator
from sft_core.serving.queries import Query
from sft_core.serving.service import ModelService, Served


def check_converses(served: Served) -> None:
    if not (objective := objective_of(served.located.model)).converses:
        raise BadInput(
            f"{served.tag} is no chat model: its objective is {objective.name}. Give it rows, "
            "with `sft predict` or /v1/predict."
        )


def chat_query(
    served: Served, messages: Sequence[Any], max_new_tokens: int | None, options: SamplingOptions
) -> Query:
    """The row that `sft predict` would read these messages as."""
    check_converses(served)
    [asked] = served.reader.of_records([{"messages": list(messages)}])
    if not isinstance(asked, Query):
        raise _refusal(asked)
    return asked._replace(max_new_tokens=max_new_tokens, options=options)


def accepted(prediction: Prediction) -> Prediction:
    if "rejected" in prediction:
        raise _refusal(prediction)
    return prediction


def _refusal(rejection: Prediction) -> BadInput:
    return BadInput(f"The conversation cannot be answered: {rejection['rejected']}.")


def new_seed() -> int:
    return secrets.randbits(31)


class Increments:
    """Turns the text so far into what is new in it. A restarted replica begins its text again."""

    def __init__(self) -> None:
        self._length = 0

    def __call__(self, so_far: str) -> str:
        new, self._length = so_far[self._length :], max(self._length, len(so_far))
        return new


class Conversation(ExitStack):
    """With one model, and perhaps with its base, which is given the very same turns."""

    def __init__(
        self,
        locator: Locator,
        against_base: bool,
        system: str | None,
        max_new_tokens: int,
        temperature: float,
    ) -> None:
        super().__init__()
        self._limit, self._temperature = max_new_tokens, temperature
        self._opening = [{"role": "system", "content": system}] if system else []
        self.messages: list[Message] = list(self._opening)
        with ExitStack() as stack:
            ours = stack.enter_context(ModelService(locator, "command"))
            check_converses(ours.served)
            ours.load(max_replicas=1)
            self._speakers = {ours.served.tag: (ours, ours.served)}
            if against_base:
                self._speakers["base"] = ours.beside(locator.of_base())
            self.enter_context(stack.pop_all())

    @property
    def speakers(self) -> list[str]:
        return list(self._speakers)

    def clear(self) -> None:
        self.messages = list(self._opening)

    def say(self, text: str, on_text: Callable[[str, str], object]) -> dict[str, Prediction]:
        """Each speaker's answer. `on_text` gets a speaker's name and each new piece of its text.
        The conversation goes on from the first one's answer, unless this raises."""
        asked = [*self.messages, {"role": "user", "content": text}]
        options = SamplingOptions(temperature=self._temperature, seed=new_seed())
        answers = {}
        for name, (service, served) in self._speakers.items():
            service.switch_to(served)
            increments = Increments()
            with closing(_written(service, chat_query(served, asked, self._limit, options))) as it:
                for answers[name] in it:
                    on_text(name, increments(accepted(answers[name])["response"]))
        own = answers[self.speakers[0]]["response"]
        if own.strip():  # No prompt may have an empty turn.
            self.messages = [*asked, {"role": "assistant", "content": own}]
        return answers


def _written(service: ModelService, query: Query) -> Generator[Prediction]:
    """The response so far, again and again, and at last the whole prediction."""
    texts: SimpleQueue[str | None] = SimpleQueue()
    with service.listening(texts.put) as stream:
        order = service.submit([query._replace(stream=stream)])
        order.add_done_callback(lambda _: texts.put(None))
        yield from ({"response": text} for text in iter(texts.get, None))
        yield order.result()[0]
