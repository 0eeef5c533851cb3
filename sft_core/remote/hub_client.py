"""An HTTP client with timeouts for `huggingface_hub` and `datasets`, whose own client has none."""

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

FailedRequests = dict[str, Exception]
"""The error of each request whose last attempt failed, by the URL's path."""

# Not a context variable, since both libraries make requests from pools of threads.
_recorders: dict[object, FailedRequests] = {}


@contextmanager
def recording_failures() -> Iterator[FailedRequests]:
    """Record failed requests, which both libraries may swallow and treat as a missing file."""
    _install()
    failed = _recorders[key := object()] = {}
    try:
        yield failed
    finally:
        del _recorders[key]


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
            _record(request, error)
            raise
        _record(request, refusal := _http_error(response))
        if refusal and _would_be_retried_without_end(response):
            raise refusal
        return response


def _http_error(response: httpx2.Response) -> Exception | None:
    if response.is_error and response.status_code != 404:  # A missing file is a valid answer.
        try:
            hf_raise_for_status(response)
        except httpx2.HTTPError as error:
            return error
    return None


def _would_be_retried_without_end(response: httpx2.Response) -> bool:
    """Whether the library would sleep past a rate window, or retry a conflict with no limit."""
    limit = parse_ratelimit_headers(response.headers)
    reset = limit.reset_in_seconds if limit and not limit.remaining else 0
    is_long = max(reset, policy.retry_after(response.headers)) > policy.RATE_WINDOW_SECONDS
    return is_long or (response.status_code == 409 and "conflicting operation" in response.text)


def _record(request: httpx2.Request, error: Exception | None) -> None:
    for failed in list(_recorders.values()):
        failed.pop(request.url.path, None)
        if error:
            failed[request.url.path] = error
