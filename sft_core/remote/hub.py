"""Context managers for all calls to the Hub. They turn errors into retryable or explained ones."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from json import JSONDecodeError

import httpx2
from huggingface_hub import constants, errors

from sft_core.base.errors import BadInput, Failure, Unavailable
from sft_core.remote import xet
from sft_core.remote.hub_client import recording_failures
from sft_core.remote.policy import Fault, causes

_TOKEN_ADVICE = "Set HF_TOKEN, or run `hf auth login`"
_NO_ROOM = re.compile(r"storage|quota", re.IGNORECASE)
# The branch has moved, perhaps by our own commit that landed late. A retry reads it again.
_CONFLICTS = (409, 412)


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
        raise BadInput(f"{key}: {name} is not a local path, nor a Hub id: {error}") from None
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
def calling(name: str, strict: bool = False) -> Iterator[None]:
    """Raises `Unavailable` for a fault that is worth retrying, and `Refused` for any other."""
    with recording_failures() as failed:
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
    if found := xet.fault_in(error):
        return found
    is_truncated = isinstance(error, OSError) and str(error).startswith("Consistency check failed")
    if is_truncated or isinstance(error, httpx2.RequestError | ConnectionError | TimeoutError):
        return Fault.unanswered(error)
    return None


def _why_unreadable(key: str, name: str, refused: Refused) -> Failure:
    fault, error = refused.fault, refused.error
    if isinstance(error, errors.RevisionNotFoundError):
        section = key.partition(".")[0]
        return BadInput(f"{section}.revision: {name} has no such branch, tag or commit.")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return BadInput(f"{key}: {name} has no {error.response.url.path.rpartition('/')[2]}.")
    if isinstance(error, errors.GatedRepoError):
        return BadInput(
            f"{key}: {name} is gated ({fault}). Ask for access on its page. {_TOKEN_ADVICE}, with "
            "a token of that account that may read gated repositories."
        )
    if fault.status in (401, 403, 404):
        return BadInput(
            f"{key}: {name} is not a local path, and the Hub does not serve it ({fault}). "
            f"Check the name. If it is private or gated: {_TOKEN_ADVICE}."
        )
    return BadInput(f"{key}: the Hub refused to serve {name} ({fault}).")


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
