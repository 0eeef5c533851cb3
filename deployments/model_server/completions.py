"""`/v1/chat/completions`: OpenAI's chat API, for a chat model.

What it cannot do is refused, since a client could not tell that it had been left out.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Annotated, Any, Literal, Self
from uuid import uuid4

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, BeforeValidator, Field, model_validator
from starlette.requests import ClientDisconnect

from deployments.model_server import ServerLimits
from deployments.model_server.queue import RequestQueue
from sft_core.base.errors import Failure
from sft_core.config.settings.types import listed
from sft_core.objectives.base import Prediction, SamplingOptions
from sft_core.serving.conversation import Increments, accepted, chat_query, new_seed
from sft_core.serving.queries import Query
from sft_core.serving.service import Served

ROUTE = "/v1/chat/completions"

_MOST_CHOICES, _MOST_STOPS, _LONGEST_STOP = 128, 16, 256
# These say who is asking, or how to store and bill the request.
_OF_NO_EFFECT = {"user", "metadata", "store", "service_tier", "safety_identifier"}
_OF_NO_EFFECT |= {"prompt_cache_key", "parallel_tool_calls"}
# Clients send these whether or not anyone has set them.
_NEUTRAL = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logprobs": False,
    "logit_bias": {},
    "tools": [],
    "tool_choice": "none",
    "response_format": {"type": "text"},
}

TokenLimit = Annotated[int, Field(ge=1, le=ServerLimits.new_tokens)]
Stop = Annotated[str, Field(min_length=1, max_length=_LONGEST_STOP)]


class StreamOptions(BaseModel):
    include_usage: bool = False


class ChatRequest(BaseModel):
    messages: list[dict[str, Any]] = Field(
        min_length=1, fail_fast=True, examples=[[{"role": "user", "content": "What is 7 + 5?"}]]
    )
    model: str = Field(
        "", description="Any name. The reply has the tag of the model that answered."
    )
    max_tokens: TokenLimit | None = Field(None, description="By default 256.", examples=[None])
    max_completion_tokens: TokenLimit | None = Field(None, examples=[None])
    temperature: float = Field(0, ge=0, le=2, description="By default 0, as in `sft predict`.")
    top_p: float = Field(1, gt=0, le=1)
    seed: int | None = Field(None, examples=[None])
    stop: Annotated[list[Stop], BeforeValidator(listed)] = Field([], max_length=_MOST_STOPS)
    n: int = Field(1, ge=1, le=_MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _only_what_it_can_do(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {key: value for key, value in body.items() if value is not None}
        for key in sorted(given.keys() - cls.model_fields.keys() - _OF_NO_EFFECT):
            if given[key] != _NEUTRAL.get(key):
                raise ValueError(f"this server does not take {key[:80]}")
        return given

    @model_validator(mode="after")
    def _awaits_an_answer(self) -> Self:
        if self.messages[-1].get("role") == "assistant":
            raise ValueError("the last message is the assistant's, and cannot be continued")
        return self

    def queries(self, served: Served, streams: list[int]) -> Iterator[Query]:
        """One for each choice."""
        options = SamplingOptions(self.temperature, self.top_p, tuple(self.stop))
        limit = self.max_completion_tokens or self.max_tokens
        query = chat_query(served, self.messages, limit, options)
        first = new_seed() if self.seed is None else self.seed % 2**31
        for seed, stream in enumerate(streams, start=first):
            yield query._replace(options=options._replace(seed=seed), stream=stream)


def chat_routes(queue: RequestQueue) -> APIRouter:
    routes, started = APIRouter(), int(time.time())

    @routes.post(ROUTE)
    async def chat_completions(body: ChatRequest, request: Request) -> Response:
        """A chat model's answer, in OpenAI's form. With `stream`, as server-sent events."""
        completion = _Completion(queue, body, request)
        if not body.stream:
            with completion:
                return JSONResponse(await completion.whole())
        events = completion.events()
        first = await anext(events)  # Until then, a refusal can still have its own status.
        return StreamingResponse(_chained(first, events), media_type="text/event-stream")

    @routes.get("/v1/models")
    async def models() -> dict[str, Any]:
        """The one model that is loaded, in OpenAI's form."""
        own = {"id": queue.service.served.tag, "object": "model", "created": started}
        return {"object": "list", "data": [own | {"owned_by": "sft"}]}

    return routes


class _Completion(ExitStack):
    """One request. Once it is closed, the model stops writing for it."""

    def __init__(self, queue: RequestQueue, body: ChatRequest, request: Request) -> None:
        super().__init__()
        self._body, self._tag = body, ""
        self._heading = {"id": f"chatcmpl-{uuid4().hex}", "created": int(time.time())}
        self._texts: asyncio.Queue[tuple[int, str] | None] = asyncio.Queue()
        hear = partial(self._hear, asyncio.get_running_loop())
        listening = (queue.service.listening(partial(hear, index)) for index in range(body.n))
        streams = list(map(self.enter_context, listening))

        def read(served: Served) -> Iterator[Query]:
            self._tag = served.tag
            return body.queries(served, streams)

        self._answering = asyncio.ensure_future(queue.answer(request, body.n, read))
        self._answering.add_done_callback(self._end)
        self.callback(self._answering.cancel)

    async def whole(self) -> dict[str, Any]:
        answers = await self._answers()
        choices = [
            _choice(index, each, message={"role": "assistant", "content": each["response"]})
            for index, each in enumerate(answers)
        ]
        return self._reply("chat.completion", choices, usage=_usage(answers))

    async def events(self) -> AsyncIterator[str]:
        increments, begun = [Increments() for _ in range(self._body.n)], set[int]()

        def event(index: int, text: str) -> str:
            role = {} if index in begun else {"role": "assistant"}
            begun.add(index)
            return self._chunk([_choice(index, delta=role | {"content": increments[index](text)})])

        with self:
            while heard := await self._texts.get():
                yield event(*heard)
            try:
                answers = await self._answers()
            except Failure as failure:
                if not begun:
                    raise
                yield _event({"error": {"message": str(failure), "type": "server_error"}})
                return
        for index, each in enumerate(answers):
            yield event(index, each["response"])
            yield self._chunk([_choice(index, each, delta={})])
        if self._body.stream_options.include_usage:
            yield self._chunk([], usage=_usage(answers))
        yield "data: [DONE]\n\n"

    def _end(self, answering: asyncio.Future[Any]) -> None:
        """Even if the client has left, and nobody asks for the outcome."""
        self.close()
        self._texts.put_nowait(None)
        if not answering.cancelled():
            answering.exception()

    def _hear(self, loop: asyncio.AbstractEventLoop, index: int, text: str) -> None:
        """Called in a replica's thread."""
        if self._body.stream:
            loop.call_soon_threadsafe(self._texts.put_nowait, (index, text))

    async def _answers(self) -> list[Prediction]:
        _, predictions = await self._answering
        return list(map(accepted, predictions))

    def _chunk(self, choices: list[dict[str, Any]], **more: Any) -> str:
        return _event(self._reply("chat.completion.chunk", choices, **more))

    def _reply(
        self,
        kind: Literal["chat.completion", "chat.completion.chunk"],
        choices: list[dict[str, Any]],
        **more: Any,
    ) -> dict[str, Any]:
        return {**self._heading, "object": kind, "model": self._tag, "choices": choices, **more}


def _choice(index: int, answer: Prediction | None = None, **content: Any) -> dict[str, Any]:
    reason = answer and ("length" if answer["cut_off"] else "stop")
    return {"index": index, **content, "logprobs": None, "finish_reason": reason}


def _usage(answers: list[Prediction]) -> dict[str, int]:
    read, written = answers[0]["prompt_tokens"], sum(each["tokens"] for each in answers)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


async def _chained(first: str, rest: AsyncIterator[str]) -> AsyncIterator[str]:
    yield first
    with suppress(ClientDisconnect):
        async for each in rest:
            yield each
