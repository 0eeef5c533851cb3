"""Asking an OpenAI-compatible server for completions, many at once.

A request that fails is repeated, or fails the step. It never leaves a sample in the bank.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any

import httpx

from sft_core.base.errors import BadInput, Failure, Unavailable
from sft_core.base.frozen import Frozen
from sft_core.base.redaction import ENDPOINT_KEY_VARIABLE
from sft_core.data.reasoning import Markup
from sft_core.inference.interface import Prompt
from sft_core.inference.jobs import GenerationJob
from sft_core.remote import policy
from sft_core.remote.policy import Fault
from sft_core.store.samples import Sample, SampleBank
from sft_core.text.profile import Profile, load_tokenizer
from sft_core.text.turns import end_ids

log = logging.getLogger(__name__)

# The reasons with which servers report a completion that they gave up on.
_ABANDONED = ("abort", "error", "cancelled")
# vLLM's fields, with which it writes what our own sampler does. Some servers refuse them.
_AS_OUR_SAMPLER = {
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
    "return_token_ids": True,
}
# llama-server ignores those, and keeps the special tokens that this field lists.
_TO_PRESERVE = "preserved_tokens"
# An endpoint may have a rate limit, so it gets this many requests at first.
_FIRST_REQUESTS = 64
# Nothing comes until a whole solution is written. By default, this makes an hour.
_TIMEOUTS_FOR_AN_ANSWER = 30

_Pending = Future[list[Sample]]


class ServerSettings(Frozen):
    """A server to generate with: one that the command `serve` starts, or a running `endpoint`."""

    section: str
    """Where its settings are in the recipe."""
    serve: str | None
    endpoint: str | None
    model_name: str | None = None
    """What the endpoint calls the model. Without it, requests name a folder with the model."""
    markup: Markup = Markup()
    """How the model marks its reasoning, which may be with special tokens."""


class _RequestLimit:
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


class CompletionClient:
    def __init__(
        self,
        job: GenerationJob,
        server: ServerSettings,
        connect: Callable[[], httpx.AsyncClient],
        model: str,
        sequences: int,
        connections: int,
    ) -> None:
        """`sequences` and `connections` are the most that may be under way at once."""
        self._job, self._server, self._connect, self._model = job, server, connect, model
        self._profile = Profile.read(job.model.tokenizer)
        self._tokenizer = load_tokenizer(job.model.tokenizer)
        ends = map(self._tokenizer.id_to_token, end_ids(job.model.tokenizer))
        # An endpoint goes on past an end token that its own copy of the model does not list.
        self._before_end = job.sampling.but(stop=(*job.sampling.stop, *ends)).before_stop
        first = _FIRST_REQUESTS * job.model.runtime.processes if server.endpoint else connections
        self._window = _RequestLimit(sequences, first, connections)
        self._stopping = asyncio.Event()
        self._answers = 0
        self._refused: set[str] = set()
        """The optional fields that this server does not take."""

    def complete_all(self, prompts: Iterable[Prompt], bank: SampleBank) -> None:
        """When one fails no more are sent, and the answers to those under way are still saved."""
        waiting, goal = iter(prompts), self._job.goal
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
        """A request may stand in the server's queue for any time, as long as others end."""
        seconds = _TIMEOUTS_FOR_AN_ANSWER * policy.timeout()
        try:
            return [ended.get(timeout=seconds), *(ended.get() for _ in range(ended.qsize()))]
        except Empty:
            silence = Fault(None, f"Timeout: no answer in {seconds:,g} s")
            raise earlier or self._failure(silence) from None

    async def _complete(self, prompt: Prompt) -> list[Sample]:
        """A server that is busy, or that has answered other requests meanwhile, gets just this
        request again. One that answers none is down, and the step's own retries wait for it."""
        whole, backoff = self._request(prompt), policy.Backoff()
        omissions = iter(self._omissions(whole))
        left_out = next(omissions)
        while True:
            answers = self._answers
            request = {name: whole[name] for name in whole.keys() - left_out}
            answer, asked = await self._ask(prompt, request)
            if not isinstance(answer, Fault):
                self._answers += 1
                self._do_without(left_out)  # Only now is it sure that they were the cause.
                return answer
            fault = answer
            if fault.status in (400, 422) and (fields := next(omissions, None)):
                left_out = fields
                continue
            if fault.status == 429:
                self._window.narrow()
            if (pause := backoff.pause_after(fault, asked)) is None:
                raise self._failure(fault)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), pause)
            if self._stopping.is_set() or (fault.status != 429 and self._answers == answers):
                raise self._failure(fault)

    def _omissions(self, request: dict[str, Any]) -> list[frozenset[str]]:
        """The optional fields to leave out of each try in turn, while the server refuses it."""
        for_many = request.keys() & {"n"}
        for_tokens = request.keys() & {*_AS_OUR_SAMPLER, _TO_PRESERVE}
        if self._server.markup.needs_special_tokens:
            for_tokens = set()
        each_try = set[str](), for_many, for_tokens, for_many | for_tokens
        return list(dict.fromkeys(frozenset(each | self._refused) for each in each_try))

    def _do_without(self, fields: frozenset[str]) -> None:
        if (fields - self._refused) & _AS_OUR_SAMPLER.keys():
            log.info("This server cannot be asked to keep special tokens, so samples may lack them")
        self._refused |= fields

    def _request(self, prompt: Prompt) -> dict[str, Any]:
        ids, sampling, bos = prompt.ids, self._job.sampling, self._profile.first_ids
        # Not every server takes ids. Each puts the tokenizer's BOS before a text.
        ids = ids[len(bos) :] if tuple(ids[: len(bos)]) == bos else ids
        optional = {
            "stop": sampling.stop,
            "n": len(prompt.numbers) > 1 and len(prompt.numbers),
            "top_k": self._server.model_name and sampling.top_k,  # A folder's config has it.
            _TO_PRESERVE: self._server.markup.special_tokens,
        }
        request = {name: value for name, value in optional.items() if value}
        return request | {
            **_AS_OUR_SAMPLER,
            "model": self._model,
            "prompt": self._tokenizer.decode(ids, skip_special_tokens=False),
            "max_tokens": sampling.room_after(prompt, self._profile),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": sampling.seed_of(prompt, prompt.numbers[0]),
        }

    async def _ask(
        self, prompt: Prompt, request: dict[str, Any]
    ) -> tuple[list[Sample] | Fault, int]:
        """The samples or the fault, and the seconds for which the server asks us to wait."""
        try:
            async with self._connect() as client:
                response = await client.post("/v1/completions", json=request)
        except httpx.RequestError as error:
            return Fault.unanswered(error), 0
        if not response.is_success:
            is_page = "html" in response.headers.get("Content-Type", "")
            fault = Fault(response.status_code, "" if is_page else response.text)
            return fault, policy.retry_after(response.headers)
        try:
            return self._samples(prompt, response.json()), 0
        except (ValueError, LookupError, TypeError, AttributeError):
            return Fault(response.status_code, "not a completion"), 0

    def _samples(self, prompt: Prompt, answer: dict[str, Any]) -> list[Sample] | Fault:
        # Or a server that holds one model would pass off its answers as those of another.
        model = str(answer.get("model") or self._model)
        if not f"{model}@".startswith((f"{self._model}@", f"{self._model}:")):  # A revision.
            advice = "Use `serve`, which starts one for each model."
            if self._server.serve:
                advice = "Have the command load {model}, and give it no other name."
            raise BadInput(
                f"{self._server.section}: the server answered as {model}, when it was asked for "
                f"{self._model}. {advice}"
            )
        choices = answer["choices"]
        whole = [each for each in choices if each["finish_reason"] not in (None, *_ABANDONED)]
        usage = answer.get("usage") if len(choices) == 1 else None  # It has only their sum.
        samples = [
            Sample(prompt.key, number, *self._written(prompt, choice, usage or {}))
            for number, choice in zip(prompt.numbers, whole, strict=False)
        ]
        return samples or Fault(None, "it gave up on a completion")

    def _written(
        self, prompt: Prompt, choice: dict[str, Any], usage: dict[str, Any]
    ) -> tuple[str, int, bool]:
        """A choice's text as our own sampler would keep it, its length, and if it was cut off."""
        sampling, ids = self._job.sampling, choice.get("token_ids")
        # The prompt's ids show whether the server's tokenizer is ours.
        if ids and choice.get("prompt_token_ids") == prompt.ids:
            text, tokens = sampling.text_of(ids, prompt, self._tokenizer), len(ids)
        else:
            text = choice["text"].encode(errors="replace").decode()
            tokens = usage.get("completion_tokens") or len(
                self._tokenizer.encode(text, add_special_tokens=False)
            )
        kept = self._before_end(text)
        is_cut = choice["finish_reason"] in ("length", "content_filter") and kept == text
        return kept, int(tokens), is_cut

    def _failure(self, fault: Fault) -> Failure:
        section = self._server.section
        if fault.is_retryable:
            return Unavailable(f"{section}: the server is not available ({fault}).")
        advice = f" Put its key in {ENDPOINT_KEY_VARIABLE}." if fault.status in (401, 403) else ""
        # A server names the field that it refuses only in the words of its answer.
        if self._server.markup.needs_special_tokens and "skip_special_tokens" in fault.reason:
            advice = " Only special tokens show where its reasoning ends. Use vLLM, or no server."
        return Failure(f"{section}: the server refused to run {self._model} ({fault}).{advice}")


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
