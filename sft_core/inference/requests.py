"""`GenerationClient`: asking an OpenAI-compatible server for samples, many at once.

A request that fails is repeated, or fails the step. It never leaves a sample in the bank. What a
request says, and how its answer is read, is in completions.py and chat.py.
"""

import asyncio
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import httpx

from sft_core.base.errors import Failure, Unavailable
from sft_core.base.frozen import Frozen
from sft_core.base.redaction import ENDPOINT_KEY_VARIABLE, redact_logs
from sft_core.config.settings.data import Api
from sft_core.data.reasoning import Markup
from sft_core.inference.interface import Prompt
from sft_core.inference.jobs import Goal
from sft_core.remote import policy
from sft_core.remote.policy import Fault
from sft_core.store.samples import Sample, SampleBank

ABANDONED = (None, "abort", "error", "cancelled")
"""The reasons with which servers report a completion that they gave up on."""

# Nothing comes until a whole solution is written. By default, this makes an hour.
_TIMEOUTS_FOR_AN_ANSWER = 30
# OpenAI's 429 for an account that has no money left, which no wait will mend.
_NO_QUOTA = "insufficient_quota"

Connect = Callable[[], httpx.AsyncClient]
_Pending = Future[list[Sample]]


class ServerSettings(Frozen):
    """A server to generate with: one that the command `serve` starts, or a running `endpoint`."""

    section: str
    """Where its settings are in the recipe."""
    serve: str | None
    endpoint: str | None
    api: Api = "completions"
    key_env: str = ENDPOINT_KEY_VARIABLE
    model_name: str | None = None
    """What the endpoint calls the model. Without it, requests name a folder with the model."""
    markup: Markup = Markup()
    """How the model marks its reasoning, which may be with special tokens."""


class RequestLimit:
    """How much may be under way at once. A server's batch holds sequences, while a rate limit
    counts requests. Their number grows with each answer, and a 429 halves it for good."""

    def __init__(self, sequences: int, first_requests: int, most_requests: int) -> None:
        self._free, self._under_way = sequences, 0
        self._most = most_requests
        self._requests = self._least = min(first_requests, most_requests)

    def take(self, sequences: int) -> bool:
        """Count a request in, if there is room for it."""
        if self._under_way and (sequences > self._free or self._under_way >= self._requests):
            return False
        self._free -= sequences
        self._under_way += 1
        return True

    def give_back(self, sequences: int) -> None:
        self._free += sequences
        self._under_way -= 1
        self._requests = min(self._requests + 1, self._most)

    def narrow(self) -> None:
        self._most = max(self._least, min(self._requests, self._most) // 2)


def connecting(url: str, key: str, is_endpoint: bool = True) -> Connect:
    """A maker of clients, one for each request. A shared client would look through all of its
    connections whenever a request starts or ends. None follows a redirect, with the key."""
    redact_logs("httpx")
    return partial(
        httpx.AsyncClient,
        base_url=url.partition("?")[0],
        params=url.partition("?")[2],
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=httpx.Timeout(policy.timeout(), read=None),
        verify=httpx.create_ssl_context(),
        trust_env=is_endpoint,
    )


class GenerationClient(ABC):
    def __init__(
        self, server: ServerSettings, connect: Connect, model: str, window: RequestLimit
    ) -> None:
        self._server, self._connect, self._model, self._window = server, connect, model, window
        self._answers, self._paused_until = 0, -math.inf

    @abstractmethod
    async def _complete(self, prompt: Prompt) -> list[Sample]:
        """The first of the prompt's samples, and perhaps more."""

    @abstractmethod
    def _route(self, base: httpx.URL) -> str:
        """The path to post to, given the address that the user has named."""

    @abstractmethod
    def _samples(self, prompt: Prompt, answer: dict[str, Any]) -> list[Sample]:
        """Those that the server did not give up on."""

    def complete_all(self, prompts: Iterable[Prompt], bank: SampleBank, goal: Goal) -> None:
        """When one fails no more are sent, and the answers to those under way are still saved."""
        waiting, self._stopping = iter(prompts), asyncio.Event()
        under_way: dict[_Pending, Prompt] = {}
        ended: SimpleQueue[_Pending] = SimpleQueue()
        first: list[Prompt] = []
        failure, meter = None, goal.meter()
        with _event_loop() as loop:
            while True:
                while not failure and (prompt := first.pop() if first else next(waiting, None)):
                    if not self._window.take(len(prompt.numbers)):
                        first.append(prompt)
                        break
                    future = asyncio.run_coroutine_threadsafe(self._complete(prompt), loop)
                    under_way[future] = prompt
                    future.add_done_callback(ended.put)
                if not under_way:
                    break
                samples = []
                for future in self._await_some(ended, failure):
                    prompt = under_way.pop(future)
                    self._window.give_back(len(prompt.numbers))
                    if error := future.exception():
                        failure = failure or error
                        loop.call_soon_threadsafe(self._stopping.set)
                        continue
                    samples += (answered := future.result())
                    if numbers := prompt.numbers[len(answered) :]:  # Not every server heeds `n`.
                        first.append(prompt.but(numbers=numbers))
                bank.add(samples)
                meter.update(len(bank) + goal.offset)
        if failure:
            raise failure

    def _await_some(
        self, ended: SimpleQueue[_Pending], earlier: BaseException | None
    ) -> list[_Pending]:
        """A request may stand in the server's queue for any time, as long as others end. Our own
        pauses are no silence of the server's."""
        seconds = left = _TIMEOUTS_FOR_AN_ANSWER * policy.timeout()
        while left > 0:
            with suppress(Empty):
                return [ended.get(timeout=left), *(ended.get() for _ in range(ended.qsize()))]
            left = self._paused_until + seconds - time.monotonic()
        raise earlier or self._failure(Fault(None, f"Timeout: no answer in {seconds:,g} s"))

    async def _send(self, prompt: Prompt, request: dict[str, Any]) -> list[Sample] | Fault:
        """The samples, or the server's refusal of this very request.

        A server that is busy, or that has answered other requests meanwhile, gets just this request
        again. One that answers none is down, and the step's own retries wait for it.
        """
        backoff = policy.Backoff()
        while True:
            answers = self._answers
            answer, asked = await self._ask(prompt, request)
            if not isinstance(answer, Fault):
                self._answers += 1
                return answer
            if not _is_passing(fault := answer):
                return fault
            if fault.status == 429:
                self._window.narrow()
            if (pause := backoff.pause_after(fault, asked)) is None:
                raise self._failure(fault)
            self._paused_until = max(self._paused_until, time.monotonic() + pause)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), pause)
            if self._stopping.is_set() or (fault.status != 429 and self._answers == answers):
                raise self._failure(fault)
            if fault.status == 429 and self._answers > answers:  # Others are getting their turn.
                backoff = policy.Backoff()

    async def _ask(
        self, prompt: Prompt, request: dict[str, Any]
    ) -> tuple[list[Sample] | Fault, float]:
        """The samples or the fault, and the seconds for which the server asks us to wait."""
        try:
            async with self._connect() as client:
                url = client.base_url.copy_with(path=self._route(client.base_url))
                response = await client.post(url, json=request)
        except httpx.RequestError as error:
            return Fault.unanswered(error), 0
        if not response.is_success:
            is_page = "html" in response.headers.get("Content-Type", "")
            fault = Fault(response.status_code, "" if is_page else response.text)
            return fault, policy.retry_after(response.headers)
        try:
            samples = self._samples(prompt, response.json())
        except (ValueError, LookupError, TypeError, AttributeError):
            return Fault(response.status_code, "not a completion"), 0
        return samples or Fault(None, "it gave up on a completion"), 0

    def _failure(self, fault: Fault, advice: str = "") -> Failure:
        section = self._server.section
        if _is_passing(fault):
            return Unavailable(f"{section}: the server is not available ({fault}).")
        if fault.status in (401, 403):
            advice = f" Put its key in {self._server.key_env}."
        return Failure(f"{section}: the server refused to run {self._model} ({fault}).{advice}")


def _is_passing(fault: Fault) -> bool:
    return fault.is_retryable and _NO_QUOTA not in fault.reason


@contextmanager
def _event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """A loop in a thread of its own, as the caller's may have one: a notebook's does. What still
    runs at the end is cancelled."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop):
            loop.run_forever()

    (thread := threading.Thread(target=run, daemon=True)).start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
