"""Data at a path or a URL, through fsspec. HTTP is read as a stream, with one plain GET."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any, TypeVar

import fsspec

from sft_core.base.errors import BadInput, Failure, SettingKey, Unavailable
from sft_core.base.locations import is_url
from sft_core.base.private_urls import revealed
from sft_core.host.watchdog import call_within, note_bytes
from sft_core.remote import policy
from sft_core.remote.policy import Fault, causes

Result = TypeVar("Result")

KEY = SettingKey("data.path")
"""The setting that an error names, unless it is `key_known_as` another."""

_BLOCK = 1 << 22
_S3 = ("s3://", "s3a://")


def is_http(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def file_system(location: str) -> tuple[Any, str]:
    """The fsspec file system of a location, and the path in it, with its secrets restored."""
    url = revealed(location)
    if not is_http(url):
        system, path = fsspec.url_to_fs(url, **_s3_options() if url.startswith(_S3) else {})
        system.invalidate_cache()  # A retry, or a second `sft.load`, must not see an old listing.
        return system, path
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
        raise as_failure(location, error) from None


def _s3_options() -> dict[str, Any]:
    """Its own timeouts are 5 and 15 seconds, and its own retries would come on top of ours."""
    if not find_spec("s3fs"):
        raise BadInput("An s3:// URL needs s3fs, which is not installed. pip install s3fs")
    ours = dict.fromkeys(("connect_timeout", "read_timeout"), policy.timeout())
    configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    return {"config_kwargs": ours | {"retries": {"total_max_attempts": 1}} | configured}


def _open(location: str) -> Any:
    system, path = file_system(location)
    # Given a size, fsspec does not ask for one, and with no blocks it asks for no ranges.
    return system.open(path, block_size=0, size=-1) if is_http(location) else system.open(path)


def _hub_errors_explained(location: str) -> AbstractContextManager[None]:
    if not location.startswith("hf://"):
        return nullcontext()
    from sft_core.remote import hub

    return hub.reading("data.path", location)


def as_failure(location: str, error: Exception) -> Failure:
    fault = _fault_in(error)
    if fault and fault.is_retryable:
        return Unavailable(f"{location} is not available ({fault}).")
    if fault and fault.status in (400, 401, 403):
        advice = "If the URL is signed, it may have expired. Otherwise check its credentials."
        return BadInput(KEY, f": {location} is refused ({fault}). {advice}")
    if isinstance(error, FileNotFoundError):
        return BadInput(KEY, f": there is no file or folder {location}.")
    return BadInput(KEY, f": {location} cannot be opened: {fault or error}")


def _fault_in(error: Exception) -> Fault | None:
    from aiohttp import ClientError, ClientResponseError, ClientSSLError

    for cause in causes(error):
        if isinstance(cause, ClientResponseError):
            return Fault(cause.status, cause.message)
        if type(cause).__module__.partition(".")[0] in ("botocore", "aiobotocore"):
            return _fault_of_s3(cause)
    if isinstance(status := getattr(error, "code", None), int) and 400 <= status < 600:
        return Fault(status, str(error))  # Google Cloud Storage puts the status in `code`.
    if isinstance(error, FileNotFoundError | PermissionError | ValueError | ClientSSLError):
        return None
    is_network = any(isinstance(cause, OSError | ClientError) for cause in causes(error))
    return Fault.unanswered(error) if is_network else None


def _fault_of_s3(error: Any) -> Fault | None:
    from botocore import exceptions

    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        # S3 answers 400 to an upload that has been silent for too long.
        is_timeout = error.response.get("Error", {}).get("Code") == "RequestTimeout"
        return Fault(408 if is_timeout else status, str(error))
    lost = exceptions.ConnectionError | exceptions.HTTPClientError | exceptions.IncompleteReadError
    is_network = isinstance(error, lost) and not isinstance(error, exceptions.SSLError)
    return Fault.unanswered(error) if is_network else None
