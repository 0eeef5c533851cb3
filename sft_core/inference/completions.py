"""Asking an OpenAI-compatible server for completions, many at once.

A request that fails is repeated, or fails the step. It never leaves a sample in the bank.
"""

import threading
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any

import httpx

from sft_core.base.errors import BadInput, Failure, Unavailable
from sft_core.base.frozen import Frozen
from sft_core.base.redaction import ENDPOINT_KEY_VARIABLE
from sft_core.inference.generation import GenerationJob, Prompt
from sft_core.remote import policy
from sft_core.remote.policy import Fault
from sft_core.store.samples import Sample, SampleBank
from sft_core.text.profile import Profile, load_tokenizer

# The reasons with which servers report a completion that they gave up on.
_ABANDONED = ("abort", "error", "cancelled")


class Server(Frozen):
    """A server to generate with: one that the command `serve` starts, or a running `endpoint`."""

    section: str
    """Where its settings are in the recipe."""
    serve: str | None
    endpoint: str | None
    model_name: str | None = None
    """What the endpoint calls the model. Without it, requests name a folder with the model."""
    keeps_special_tokens: bool = False
    """Whether to ask for them, as nothing else shows where this model's reasoning ends."""


class CompletionClient:
    def __init__(
        self, job: GenerationJob, server: Server, client: httpx.Client, model: str
    ) -> None:
        self._job, self._server, self._client, self._model = job, server, client, model
        self._profile = Profile.read(job.model.tokenizer)
        self._tokenizer = load_tokenizer(job.model.tokenizer)
        self._stopping = threading.Event()
        self._answers = 0
        self._takes_n = True

    def complete_all(self, prompts: Iterable[Prompt], bank: SampleBank, at_once: int) -> None:
        """When one fails no more are sent, and the answers to those under way are still saved."""
        pool, waiting, goal = ThreadPoolExecutor(at_once), iter(prompts), self._job.goal
        under_way: dict[Future[list[Sample]], Prompt] = {}
        rest: list[Prompt] = []
        failure, meter = None, goal.meter()
        try:
            while True:
                if not failure:
                    room = at_once - len(under_way) - len(rest)
                    for prompt in (*rest, *islice(waiting, room)):
                        under_way[pool.submit(self._complete, prompt)] = prompt
                if not under_way:
                    break
                samples, rest = [], []
                for future in wait(under_way, return_when=FIRST_COMPLETED).done:
                    prompt = under_way.pop(future)
                    if error := future.exception():
                        failure = failure or error
                        self._stopping.set()
                        continue
                    samples += (answered := future.result())
                    if numbers := prompt.numbers[len(answered) :]:  # Not every server heeds `n`.
                        rest.append(prompt.but(numbers=numbers))
                bank.add(samples)
                meter.update(len(bank) + goal.offset)
        finally:
            self._stopping.set()
            pool.shutdown(wait=False)
        if failure:
            raise failure

    def _complete(self, prompt: Prompt) -> list[Sample]:
        """A server that is busy, or that has answered other requests meanwhile, gets just this
        request again. One that answers none is down, and the step's own retries wait for it."""
        pauses = iter(policy.retry_delays())
        while True:
            answers, request = self._answers, self._request(prompt)
            answer, asked = self._ask(prompt, request)
            if not isinstance(answer, Fault):
                self._answers += 1
                return answer
            fault = answer
            if fault.status in (400, 422) and "n" in request:
                self._takes_n = False
                continue
            if not fault.is_retryable or (pause := next(pauses, None)) is None:
                raise self._failure(fault)
            self._stopping.wait(max(pause, min(asked, policy.RATE_WINDOW_SECONDS)))
            if self._stopping.is_set() or (fault.status != 429 and self._answers == answers):
                raise self._failure(fault)

    def _request(self, prompt: Prompt) -> dict[str, Any]:
        ids, sampling, bos = prompt.ids, self._job.sampling, self._profile.first_ids
        # Not every server takes ids. Each puts the tokenizer's BOS before a text.
        ids = ids[len(bos) :] if tuple(ids[: len(bos)]) == bos else ids
        optional = {
            "stop": sampling.stop,
            "n": self._takes_n and len(prompt.numbers) > 1 and len(prompt.numbers),
            "top_k": self._server.model_name and sampling.top_k,  # A folder's config has it.
        }
        request = {name: value for name, value in optional.items() if value}
        if self._server.keeps_special_tokens:
            request |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
        return request | {
            "model": self._model,
            "prompt": self._tokenizer.decode(ids, skip_special_tokens=False),
            "max_tokens": sampling.room_after(prompt, self._profile),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": sampling.seed_of(prompt, prompt.numbers[0]),
        }

    def _ask(self, prompt: Prompt, request: dict[str, Any]) -> tuple[list[Sample] | Fault, int]:
        """The samples or the fault, and the seconds for which the server asks us to wait."""
        try:
            response = self._client.post("/v1/completions", json=request)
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
            raise BadInput(
                f"{self._server.section}: the server answered as {model}, when it was asked for "
                f"{self._model}. Use `serve`, which starts one for each model."
            )
        choices, samples = answer["choices"], []
        whole = [each for each in choices if each["finish_reason"] not in (None, *_ABANDONED)]
        for number, choice in zip(prompt.numbers, whole, strict=False):
            text = choice["text"].encode(errors="replace").decode()
            tokens = (answer.get("usage") or {}).get("completion_tokens")
            if tokens is None or len(choices) > 1:  # `usage` has only their sum.
                tokens = len(self._tokenizer.encode(text, add_special_tokens=False))
            is_cut = choice["finish_reason"] in ("length", "content_filter")
            text = self._job.sampling.before_stop(text)
            samples.append(Sample(prompt.key, number, text, int(tokens), is_cut))
        return samples or Fault(None, "it gave up on a completion")

    def _failure(self, fault: Fault) -> Failure:
        section = self._server.section
        if fault.is_retryable:
            return Unavailable(f"{section}: the server is not available ({fault}).")
        advice = f" Put its key in {ENDPOINT_KEY_VARIABLE}." if fault.status in (401, 403) else ""
        return Failure(f"{section}: the server refused to run {self._model} ({fault}).{advice}")
