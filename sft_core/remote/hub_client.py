"""The HTTP client under `huggingface_hub` and `datasets`, in place of one that waits for ever."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import httpx2
from huggingface_hub import set_client_factory
from huggingface_hub.utils import hf_raise_for_status, parse_ratelimit_headers
from huggingface_hub.utils._http import hf_request_event_hook

from sft_core.base.redaction import redact_logs
from sft_core.remote import policy

Unanswered = dict[str, Exception]
"""By path, the error of each request whose last try failed."""

# Not a context variable, since both libraries make requests from pools of threads.
_listeners: dict[object, Unanswered] = {}


@contextmanager
def listening() -> Iterator[Unanswered]:
    """Both libraries swallow faults, and go on as if a file were absent. This still sees them."""
    _install()
    unanswered = _listeners[key := object()] = {}
    try:
        yield unanswered
    finally:
        del _listeners[key]


@cache
def _install() -> None:
    hooks = {"request": [hf_request_event_hook]}
    set_client_factory(lambda: _Client(event_hooks=hooks, follow_redirects=True, timeout=None))
    redact_logs("huggingface_hub.utils._http", "huggingface_hub.file_download", "httpx2")


class _Client(httpx2.Client):
    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        # On each request, because calls such as `model_info` override the client's with None.
        own, most = request.extensions["timeout"], policy.timeout()
        request.extensions["timeout"] = {name: min(own[name] or most, most) for name in own}
        try:
            response = super().send(request, **options)
        except httpx2.RequestError as error:
            _note(request, error)
            raise
        _note(request, refusal := _refusal(response))
        if refusal and _would_be_retried_without_end(response):
            raise refusal
        return response


def _refusal(response: httpx2.Response) -> Exception | None:
    if response.is_error and response.status_code != 404:  # That a file is absent is an answer.
        try:
            hf_raise_for_status(response)
        except httpx2.HTTPError as error:
            return error
    return None


def _would_be_retried_without_end(response: httpx2.Response) -> bool:
    """The library sleeps for as long as it is asked to, and repeats this conflict with no limit."""
    limit = parse_ratelimit_headers(response.headers)
    reset = limit.reset_in_seconds if limit and not limit.remaining else 0
    is_long = max(reset, policy.asked_to_wait(response.headers)) > policy.RATE_WINDOW_SECONDS
    return is_long or (response.status_code == 409 and "conflicting operation" in response.text)


def _note(request: httpx2.Request, error: Exception | None) -> None:
    for unanswered in list(_listeners.values()):
        unanswered.pop(request.url.path, None)
        if error:
            unanswered[request.url.path] = error
