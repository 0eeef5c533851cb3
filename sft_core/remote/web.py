"""Data at a path or a URL, through fsspec. HTTP is read as a stream, with one plain GET."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import fsspec

from sft_core.base.errors import BadInput, Failure, Unavailable
from sft_core.base.locations import is_url
from sft_core.base.private_urls import revealed
from sft_core.host.watchdog import call_within, note_bytes
from sft_core.remote import policy
from sft_core.remote.policy import Fault, causes

Result = TypeVar("Result")

_BLOCK = 1 << 22


def is_http(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def file_system(location: str) -> tuple[Any, str]:
    """The fsspec file system of a location, and the path in it, with its secrets restored."""
    url = revealed(location)
    if not is_http(url):
        return fsspec.url_to_fs(url)
    from aiohttp import ClientTimeout

    # aiohttp's own timeout is five minutes for the whole of a download, however well it goes.
    timeout = ClientTimeout(connect=policy.timeout(), sock_read=policy.timeout())
    # By default it also re-encodes a URL that is already escaped, which breaks a signature.
    is_escaped = url.isascii() and " " not in url
    options = {"timeout": timeout, "trust_env": True}
    configured = fsspec.config.conf.get("http", {}).get("client_kwargs", {})
    return fsspec.filesystem("http", encoded=is_escaped, client_kwargs=options | configured), url


def blocks(location: str) -> Iterator[bytes]:
    """Stream the file's content in blocks."""
    with with_remote_errors(location, _open, location) as file:
        while block := with_remote_errors(location, file.read, _BLOCK):
            note_bytes(len(block))
            yield block


def with_remote_errors(location: str, call: Callable[..., Result], *arguments: Any) -> Result:
    """Make a call that touches `location`, with a timeout, and raise a `Failure` if it fails."""
    try:
        with _hub_errors_explained(location):
            if is_url(location) and not is_http(location):  # Backends share no timeout option.
                return call_within(policy.long_timeout(), call, *arguments)
            return call(*arguments)
    except Failure:
        raise
    except Exception as error:  # Each backend has its own exception types.
        if not is_url(location) and not isinstance(error, OSError | ValueError):
            raise
        raise _as_failure(location, error) from None


def _open(location: str) -> Any:
    system, path = file_system(location)
    # Given a size, fsspec does not ask for one, and with no blocks it asks for no ranges.
    return system.open(path, block_size=0, size=-1) if is_http(location) else system.open(path)


def _hub_errors_explained(location: str) -> AbstractContextManager[None]:
    if not location.startswith("hf://"):
        return nullcontext()
    from sft_core.remote import hub

    return hub.reading("data.path", location)


def _as_failure(location: str, error: Exception) -> Failure:
    fault = _fault_in(error)
    if fault and fault.is_retryable:
        return Unavailable(f"{location} is not available ({fault}).")
    if fault and fault.status in (400, 401, 403):
        advice = "If the URL is signed, it may have expired. Otherwise check its credentials."
        return BadInput(f"data.path: {location} is refused ({fault}). {advice}")
    if isinstance(error, FileNotFoundError):
        return BadInput(f"data.path: there is no file or folder {location}.")
    return BadInput(f"data.path: {location} cannot be opened: {fault or error}")


def _fault_in(error: Exception) -> Fault | None:
    from aiohttp import ClientError, ClientResponseError, ClientSSLError

    for cause in causes(error):
        if isinstance(cause, ClientResponseError):
            return Fault(cause.status, cause.message)
    if isinstance(status := getattr(error, "code", None), int) and 400 <= status < 600:
        return Fault(status, str(error))  # Google Cloud Storage puts the status in `code`.
    if isinstance(error, FileNotFoundError | PermissionError | ValueError | ClientSSLError):
        return None
    is_network = any(isinstance(cause, OSError | ClientError) for cause in causes(error))
    return Fault.unanswered(error) if is_network else None
