"""Asking an OpenAI-compatible server for completions, many at once."""

import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import httpx

from sft_core.base.errors import BadInput, Failure, Unavailable
from sft_core.base.redaction import ENDPOINT_KEY_VARIABLE
from sft_core.inference.generation import Completion, GenerationJob, save_finished
from sft_core.remote import policy
from sft_core.remote.policy import Fault
from sft_core.text.profile import Profile, load_tokenizer


class CompletionClient:
    def __init__(self, job: GenerationJob, client: httpx.Client, folder: Path) -> None:
        self._job, self._client, self._model = job, client, str(folder)
        self._profile = Profile.read(job.model.tokenizer)
        self._tokenizer = load_tokenizer(job.model.tokenizer)
        self._stopping = threading.Event()

    def complete_all(self, indices: Sequence[int], at_once: int) -> None:
        """When one fails no more are sent, and the answers to those under way are still saved."""
        pool = ThreadPoolExecutor(at_once)
        try:
            futures = [pool.submit(self._complete, index) for index in indices]
            done, _ = wait(futures, return_when=FIRST_EXCEPTION)
        finally:
            self._stopping.set()
            pool.shutdown(wait=False, cancel_futures=True)
        pool.shutdown()
        for future in done:
            future.result()

    def _complete(self, index: int) -> None:
        response = self._post(request := self._request(index))
        # A server that is merely busy gets just this request again, while the others go on.
        for pause in policy.retry_delays():
            if response.status_code != 429:
                break
            asked = min(policy.retry_after(response.headers), policy.RATE_WINDOW_SECONDS)
            if self._stopping.wait(max(pause, asked)):
                return
            response = self._post(request)
        if not response.is_success:
            is_page = "html" in response.headers.get("Content-Type", "")
            raise self._failure(Fault(response.status_code, "" if is_page else response.text))
        save_finished(self._job.work, [self._completion(index, response)])

    def _request(self, index: int) -> dict[str, Any]:
        ids, sampling, bos = self._job.prompts[index], self._job.sampling, self._profile.first_ids
        room = (self._profile.max_length or len(ids) + sampling.max_tokens) - len(ids)
        # Not every server takes ids. Each puts the tokenizer's BOS before a text.
        ids = ids[len(bos) :] if tuple(ids[: len(bos)]) == bos else ids
        return {
            **({"stop": sampling.stop} if sampling.stop else {}),
            "model": self._model,
            "prompt": self._tokenizer.decode(ids, skip_special_tokens=False),
            "max_tokens": max(1, min(sampling.max_tokens, room)),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": index,
        }

    def _post(self, request: dict[str, Any]) -> httpx.Response:
        try:
            return self._client.post("/v1/completions", json=request)
        except httpx.RequestError as error:
            raise self._failure(Fault.unanswered(error)) from None

    def _failure(self, fault: Fault) -> Failure:
        if fault.is_retryable:
            return Unavailable(f"validation.reasoning: the server is not available ({fault}).")
        advice = f" Put its key in {ENDPOINT_KEY_VARIABLE}." if fault.status in (401, 403) else ""
        refused = f"validation.reasoning: the server refused to run {self._model} ({fault})."
        return Failure(refused + advice)

    def _completion(self, index: int, response: httpx.Response) -> Completion:
        try:
            answer = response.json()
            [choice], model = answer["choices"], answer.get("model")
            completion = Completion(
                index=index,
                text=choice["text"],
                tokens=answer["usage"]["completion_tokens"],
                cut_off=choice["finish_reason"] == "length",
            )
        except (ValueError, LookupError, TypeError):
            raise self._failure(Fault(response.status_code, "not a completion")) from None
        # Or a server that holds one model would pass off its answers as those of both.
        if not str(model).startswith(self._model):
            raise BadInput(
                f"validation.reasoning: the server answered as {model}, when it was asked for "
                f"{self._model}. Use `serve`, which starts one for each model."
            )
        return completion
