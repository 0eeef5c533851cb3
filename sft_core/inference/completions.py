"""The completions API, which gets the very text that our own sampler would continue."""

import logging
from typing import Any

import httpx

from sft_core.base.errors import BadInput, Failure
from sft_core.inference.interface import Prompt
from sft_core.inference.jobs import GenerationJob
from sft_core.inference.requests import (
    ABANDONED,
    Connect,
    GenerationClient,
    RequestLimit,
    ServerSettings,
)
from sft_core.remote.policy import Fault
from sft_core.store.samples import Sample
from sft_core.text.profile import Profile, load_tokenizer
from sft_core.text.turns import end_ids

log = logging.getLogger(__name__)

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


class CompletionClient(GenerationClient):
    def __init__(
        self,
        job: GenerationJob,
        server: ServerSettings,
        connect: Connect,
        model: str,
        sequences: int,
        connections: int,
    ) -> None:
        """`sequences` and `connections` are the most that may be under way at once."""
        first = _FIRST_REQUESTS * job.model.runtime.processes if server.endpoint else connections
        super().__init__(server, connect, model, RequestLimit(sequences, first, connections))
        self._job = job
        self._profile = Profile.read(job.model.tokenizer)
        self._tokenizer = load_tokenizer(job.model.tokenizer)
        ends = map(self._tokenizer.id_to_token, end_ids(job.model.tokenizer))
        # An endpoint goes on past an end token that its own copy of the model does not list.
        self._before_end = job.sampling.but(stop=(*job.sampling.stop, *ends)).before_stop
        self._refused: set[str] = set()
        """The optional fields that this server does not take."""

    async def _complete(self, prompt: Prompt) -> list[Sample]:
        whole = self._request(prompt)
        for left_out in self._omissions(whole):
            answer = await self._send(prompt, {n: whole[n] for n in whole.keys() - left_out})
            if not isinstance(answer, Fault):
                self._do_without(left_out)  # Only now is it sure that they were the cause.
                return answer
            if (fault := answer).status not in (400, 422):
                break
        raise self._refusal(fault)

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

    def _route(self, base: httpx.URL) -> str:
        return base.path.rstrip("/").removesuffix("/v1") + "/v1/completions"

    def _samples(self, prompt: Prompt, answer: dict[str, Any]) -> list[Sample]:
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
        whole = [each for each in choices if each["finish_reason"] not in ABANDONED]
        usage = answer.get("usage") if len(choices) == 1 else None  # It has only their sum.
        return [
            Sample(prompt.key, number, *self._written(prompt, choice, usage or {}))
            for number, choice in zip(prompt.numbers, whole, strict=False)
        ]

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

    def _refusal(self, fault: Fault) -> Failure:
        # A server names the field that it refuses only in the words of its answer.
        if self._server.markup.needs_special_tokens and "skip_special_tokens" in fault.reason:
            advice = " Only special tokens show where its reasoning ends. Use vLLM, or no server."
            return self._failure(fault, advice)
        return self._failure(fault)
