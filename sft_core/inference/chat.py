"""The chat API, as OpenAI and vLLM have it. It needs no tokenizer, so a model may have any name.

Each sample is a request of its own. Servers differ in whether they take `n`, and with it `usage`
has only the sum of the lengths. A refusal is stored as an empty sample, so it is paid for once.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

import httpx

from sft_core.base.errors import Unusable
from sft_core.base.locations import is_hub_id
from sft_core.base.private_urls import revealed
from sft_core.base.redaction import key_in
from sft_core.data.example import with_think_tags
from sft_core.data.formats.conversations import messages_of
from sft_core.inference.interface import Prompt, Sampling
from sft_core.inference.jobs import Goal
from sft_core.inference.requests import (
    ABANDONED,
    Connect,
    GenerationClient,
    RequestLimit,
    ServerSettings,
    connecting,
)
from sft_core.remote.policy import Fault
from sft_core.store.samples import Sample, SampleBank

log = logging.getLogger(__name__)

# A hosted API may allow only a few at once. One more is sent for each answer, up to the second.
_FIRST_REQUESTS, _MOST_REQUESTS = 8, 512
_LIMITS = ("max_tokens", "max_completion_tokens")
_OPTIONAL = ("temperature", "top_p", "top_k", "stop", "seed")
_UNSUPPORTED = re.compile(
    r"(?i)unsupported|not support|unrecognized|unknown|unexpected|not permitted"
)
_TOO_LONG = re.compile(r"(?i)context[ _](length|size|window)|too large|maximum model length")
_FILTERED = re.compile(r"content_filter|content_policy_violation|invalid_prompt")


class ChatClient(GenerationClient):
    def __init__(
        self,
        server: ServerSettings,
        connect: Connect,
        model: str,
        sampling: Sampling,
        window: RequestLimit | None = None,
    ) -> None:
        window = window or RequestLimit(_MOST_REQUESTS, _FIRST_REQUESTS, _MOST_REQUESTS)
        super().__init__(server, connect, model, window)
        self._sampling, self._usage = sampling, Counter[str]()
        self._limit = _LIMITS[0]
        """Every server knows the first, but OpenAI's reasoning models take only the second."""
        self._refused: set[str] = set()
        self._names = {model}
        """Under which the server has answered."""

    @classmethod
    def at(cls, server: ServerSettings, sampling: Sampling) -> "ChatClient":
        """For a model of which only its endpoint and its name are known."""
        assert server.endpoint and server.model_name
        connect = connecting(revealed(server.endpoint), key_in(server.key_env))
        return cls(server, connect, server.model_name, sampling)

    def complete_all(self, prompts: Iterable[Prompt], bank: SampleBank, goal: Goal) -> None:
        singly = (each.but(numbers=(number,)) for each in prompts for number in each.numbers)
        super().complete_all(singly, bank, goal)

    def log_usage(self) -> None:
        if usage := self._usage:
            log.info(
                f"{self._model}: {usage['answers']:,} answers, of which {usage['refusals']:,} are "
                f"refusals. Tokens: {usage['prompt']:,} sent, {usage['completion']:,} written"
            )

    def _route(self, base: httpx.URL) -> str:
        root = base.path.rstrip("/").removesuffix("/chat/completions")
        return root + "/v1" * (not re.search(r"/v\d", root)) + "/chat/completions"

    async def _complete(self, prompt: Prompt) -> list[Sample]:
        request = self._request(prompt)
        while isinstance(answer := await self._send(prompt, request), Fault):
            if answer.status not in (400, 422):
                raise self._failure(answer)
            if amended := self._amended(request, answer.reason):
                request = amended
                continue
            is_too_long = bool(_TOO_LONG.search(answer.reason))
            if not (is_too_long or _FILTERED.search(answer.reason)):
                raise self._failure(answer)
            self._usage.update(answers=1, refusals=1)
            return [Sample(prompt.key, prompt.numbers[0], "", 0, is_too_long)]
        return answer

    def _request(self, prompt: Prompt) -> dict[str, Any]:
        sampling = self._sampling
        optional = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "stop": sampling.stop or None,
            "seed": sampling.seed_of(prompt, prompt.numbers[0]),
        }
        messages = [{"role": it["role"], "content": it["content"]} for it in prompt.messages]
        request = {"model": self._model, "messages": messages, self._limit: sampling.max_tokens}
        sent = optional.keys() - self._refused
        return request | {name: optional[name] for name in sent if optional[name] is not None}

    def _amended(self, request: dict[str, Any], reason: str) -> dict[str, Any] | None:
        """A request that may do in place of one that was refused for this reason."""
        unlimited = {name: value for name, value in request.items() if name not in _LIMITS}
        if _TOO_LONG.search(reason):  # The model has less room than that, and may use all it has.
            return unlimited if unlimited != request else None
        if _LIMITS[0] in request and _LIMITS[1] in reason:
            self._limit = _LIMITS[1]
            return unlimited | {self._limit: self._sampling.max_tokens}
        named = {
            each for each in _OPTIONAL if each in request and re.search(rf"\b{each}\b", reason)
        }
        if not (named and _UNSUPPORTED.search(reason)):
            return None
        for name in sorted(named - self._refused - {"stop", "seed"}):
            log.warning("%s takes no %s, so its own applies", self._model, name)
        self._refused |= named
        return {name: value for name, value in request.items() if name not in named}

    def _samples(self, prompt: Prompt, answer: dict[str, Any]) -> list[Sample]:
        choice, usage = answer["choices"][0], answer.get("usage") or {}
        if (ending := choice["finish_reason"]) in ABANDONED:
            return []
        message, tokens = choice["message"], int(usage.get("completion_tokens") or 0)
        is_refusal = bool(message.get("refusal")) or ending == "content_filter"
        self._usage.update(answers=1, refusals=is_refusal, completion=tokens)
        self._usage.update(prompt=int(usage.get("prompt_tokens") or 0))
        self._note_name(str(answer.get("model") or self._model))
        text = "" if is_refusal or message.get("tool_calls") else _text_of(message)
        kept = self._sampling.before_stop(text)
        is_cut_off = ending == "length" and kept == text
        return [Sample(prompt.key, prompt.numbers[0], kept, tokens, is_cut_off)]

    def _note_name(self, name: str) -> None:
        """An alias is answered under a dated name. A server with one model may answer for any."""
        if name not in self._names and not name.startswith(self._model):
            log.warning(
                "%s: %s was asked for, and %s answered", self._server.section, self._model, name
            )
        self._names.add(name)


def served_model(endpoint: str, name: str) -> list[str]:
    """What tells a model at a chat API from any other. `org/name` means the same at every server,
    while `teacher` is only that server's word."""
    address = urlsplit(endpoint)
    path = address.path.rstrip("/").removesuffix("/v1")
    return [name] if "/" in name and is_hub_id(name) else [name, address.netloc + path]


def _text_of(message: dict[str, Any]) -> str:
    """With any reasoning between think tags. vLLM and DeepSeek give it in a field of its own."""
    try:
        [turn] = messages_of([message | {"role": "assistant"}])
    except Unusable:  # It has no text.
        return ""
    return with_think_tags(turn)["content"].encode(errors="replace").decode()
