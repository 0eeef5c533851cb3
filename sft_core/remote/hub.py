"""Context managers for all calls to the Hub. They turn errors into retryable or explained ones.

`huggingface_hub` and `datasets` are given an HTTP client of ours, since their own has no timeouts.
Large files go through Xet, the Hub's other transport. Its errors are only text, which is matched.
"""

import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from json import JSONDecodeError
from typing import Any

import httpx2
from huggingface_hub import constants, errors, get_session, set_client_factory
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, parse_ratelimit_headers
from huggingface_hub.utils._http import hf_request_event_hook
from huggingface_hub.utils._xet import abort_xet_session

from sft_core.base.errors import BadInput, Failure, SettingKey, Unavailable
from sft_core.base.redaction import redact_logs
from sft_core.host.watchdog import Activity, every
from sft_core.remote import policy
from sft_core.remote.policy import Fault, causes

_TOKEN_ADVICE = "Set HF_TOKEN, or run `hf auth login`"
_NO_ROOM = re.compile(r"storage|quota", re.IGNORECASE)
# The branch has moved, perhaps by our own commit that landed late. A retry reads it again.
_CONFLICTS = (409, 412)

_XET_STATUS = re.compile(r"HTTP status \w+ error \((\d{3}) ([^)]*)\)")
_XET_NETWORK_ERROR = re.compile(r"CAS Client Error|Network error|error sending request")
_XET_DISK_ERROR = re.compile(r"\(os error (13|28|30|122)\)")

_FailedRequests = dict[str, Exception]
"""The error of each request whose last attempt failed, by the URL's path."""

# Not a context variable, since both libraries make requests from pools of threads.
_recorders: dict[object, _FailedRequests] = {}


class Refused(Failure):
    """The Hub has answered, and would give the same answer again."""

    def __init__(self, name: str, fault: Fault, error: BaseException) -> None:
        super().__init__(f"The Hub refused a request for {name} ({fault}).")
        self.fault, self.error = fault, error


@contextmanager
def reading(key: str, name: str, cache_will_do: bool = False) -> Iterator[None]:
    """Wrap the download of `name`, which the setting `key` gave. Any failed request fails the
    block, even one that the library ignored, unless `cache_will_do`."""
    try:
        with calling(name, strict=not cache_will_do):
            yield
    except errors.HFValidationError as error:
        raise BadInput(
            SettingKey(key), f": {name} is not a local path, nor a Hub id: {error}"
        ) from None
    except Refused as refused:
        raise _why_unreadable(key, name, refused) from None


@contextmanager
def writing(repo_id: str) -> Iterator[None]:
    try:
        with calling(repo_id):
            yield
    except errors.HFValidationError as error:
        raise BadInput(f"publish.repo_id: {error}") from None
    except Refused as refused:
        raise _why_unwritable(repo_id, refused.fault) from None


@contextmanager
def uploading(repo_id: str) -> Iterator[None]:
    """Abort an upload that stalls, because Xet has no timeout on its last request. If the Hub
    refuses a write token, ask for one again to get the reason, which Xet drops."""
    activity, gave_up = Activity(), threading.Event()

    def abort_if_stalled() -> None:
        if not activity.has_moved():
            gave_up.set()
            abort_xet_session()

    try:
        with every(policy.long_timeout(), abort_if_stalled):
            yield
    except (RuntimeError, OSError) as error:
        if gave_up.is_set() and "cancelled" in str(error):
            raise TimeoutError(f"the upload stood still for {policy.long_timeout():g} s") from None
        fault = _xet_fault_in(error)
        if isinstance(fault, Fault) and not fault.is_retryable and "xet-write-token" in str(error):
            url = f"{constants.ENDPOINT}/api/models/{repo_id}/xet-write-token/main"
            hf_raise_for_status(get_session().get(url, headers=build_hf_headers()))
        raise


@contextmanager
def calling(name: str, strict: bool = False) -> Iterator[None]:
    """Raises `Unavailable` for a fault that is worth retrying, and `Refused` for any other."""
    with _recording_failures() as failed:
        try:
            yield
        except Exception as error:
            # What a library raises after it has swallowed a fault is only a consequence.
            swallowed = [*failed.values()] if strict or isinstance(error, JSONDecodeError) else []
            _raise_first_fault(name, [*reversed(swallowed), error])
            raise
    if strict:
        _raise_first_fault(name, failed.values())


def _raise_first_fault(name: str, suspects: Iterable[Exception]) -> None:
    """Raise our own error for the first suspect that is the Hub's or the network's fault."""
    for error in suspects:
        for cause in causes(error):
            if isinstance(cause, errors.OfflineModeIsEnabled):
                message = f"{name} needs the Hub, and HF_HUB_OFFLINE is set. Unset it."
                raise Failure(message) from None
            if isinstance(fault := _fault_in(cause), OSError):
                raise fault from None
            if fault and fault.is_retryable:
                raise Unavailable(f"The Hub is not available for {name} ({fault}).") from None
            if fault:
                raise Refused(name, fault, error) from None
        if isinstance(error, errors.LocalEntryNotFoundError):
            message = f"{name} is not cached, and {constants.ENDPOINT} is out of reach."
            raise Unavailable(message) from None


def _fault_in(error: BaseException) -> Fault | OSError | None:
    if isinstance(error, errors.HfHubHTTPError):
        return Fault(error.response.status_code, error.server_message or "")
    if isinstance(error, JSONDecodeError | errors.FileMetadataError):
        return Fault(None, f"what answered at {constants.ENDPOINT} is not the Hub")
    if found := _xet_fault_in(error):
        return found
    is_truncated = isinstance(error, OSError) and str(error).startswith("Consistency check failed")
    if is_truncated or isinstance(error, httpx2.RequestError | ConnectionError | TimeoutError):
        return Fault.unanswered(error)
    return None


def _xet_fault_in(error: BaseException) -> Fault | OSError | None:
    """The HTTP, network or disk error that Xet's message describes, or None if it is not Xet's."""
    if not isinstance(error, RuntimeError | OSError):
        return None
    if found := _XET_STATUS.search(text := str(error)):
        return Fault(int(found[1]), f"{found[2]}, by Xet")
    if found := _XET_DISK_ERROR.search(text):
        return OSError(int(found[1]), os.strerror(int(found[1])), constants.HF_HUB_CACHE)
    return Fault(None, text.rpartition(": ")[2]) if _XET_NETWORK_ERROR.search(text) else None


def _why_unreadable(key: str, name: str, refused: Refused) -> Failure:
    fault, error = refused.fault, refused.error
    if isinstance(error, errors.RevisionNotFoundError):
        section = key.partition(".")[0]
        return BadInput(f"{section}.revision: {name} has no such branch, tag or commit.")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return BadInput(
            SettingKey(key), f": {name} has no {error.response.url.path.rpartition('/')[2]}."
        )
    if isinstance(error, errors.GatedRepoError):
        return BadInput(
            SettingKey(key),
            f": {name} is gated ({fault}). Ask for access on its page. {_TOKEN_ADVICE}, with "
            "a token of that account that may read gated repositories.",
        )
    if fault.status in (401, 403, 404):
        return BadInput(
            SettingKey(key),
            f": {name} is not a local path, and the Hub does not serve it ({fault}). "
            f"Check the name. If it is private or gated: {_TOKEN_ADVICE}.",
        )
    return BadInput(SettingKey(key), f": the Hub refused to serve {name} ({fault}).")


def _why_unwritable(repo_id: str, fault: Fault) -> Failure:
    message = f"The Hub refused to write {repo_id} ({fault})."
    if fault.status in _CONFLICTS:
        return Unavailable(message)
    if _NO_ROOM.search(fault.reason):
        advice = "Earlier weights stay in a repository's history, and count. Delete some"
        return Failure(f"{message} {advice} under Settings, Storage on its page, and retry.")
    if fault.status in (401, 403):
        return Failure(f"{message} {_TOKEN_ADVICE}, with a token that may write to it.")
    return Failure(message)


@contextmanager
def _recording_failures() -> Iterator[_FailedRequests]:
    """Record failed requests, which both libraries may swallow and treat as a missing file."""
    _install_client()
    failed = _recorders[key := object()] = {}
    try:
        yield failed
    finally:
        del _recorders[key]


@cache
def _install_client() -> None:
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
