"""Sorting the Hub client's exceptions into those worth a retry and those not."""

from collections.abc import Iterator
from contextlib import contextmanager

import httpx2
from huggingface_hub import errors

from sft_core.errors import BadInput, Failure, Transient

_TOKEN_ADVICE = "Set HF_TOKEN, or run `hf auth login`"


@contextmanager
def reading(key: str, name: str) -> Iterator[None]:
    """Fetch what the setting `key` names."""
    try:
        with _passing_faults(name):
            yield
    except errors.RevisionNotFoundError:
        section = key.partition(".")[0]
        raise BadInput(f"{section}.revision: {name} has no such branch, tag or commit.") from None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise BadInput(
            f"{key}: {name} is not a local path, and the Hub does not give it out "
            f"({_summary(error)}). Check the name. If it is private or gated: {_TOKEN_ADVICE}."
        ) from None


@contextmanager
def writing(repo_id: str) -> Iterator[None]:
    try:
        with _passing_faults(repo_id):
            yield
    except errors.HfHubHTTPError as error:
        denied = error.response.status_code in (401, 403)
        advice = f" {_TOKEN_ADVICE}, with a token that may write to it." if denied else ""
        raise Failure(f"The Hub refused to write {repo_id} ({_summary(error)}).{advice}") from None


@contextmanager
def _passing_faults(name: str) -> Iterator[None]:
    try:
        yield
    except (httpx2.HTTPError, OSError, RuntimeError) as error:
        # The client wraps what went wrong in a download or in the upload of a large file.
        cause: BaseException | None = error
        while cause and not isinstance(cause, httpx2.HTTPError | ConnectionError):
            cause = cause.__cause__
        if cause is None:
            if isinstance(error, errors.LocalEntryNotFoundError):
                raise Transient(f"{name} is not cached, and the Hub is out of reach.") from None
            raise
        if isinstance(cause, errors.HfHubHTTPError):
            status = cause.response.status_code
            if status < 500 and status not in (408, 429):
                raise cause from None
        raise Transient(f"The Hub did not answer for {name} ({_summary(cause)}).") from None


def _summary(error: BaseException) -> str:
    if isinstance(error, errors.HfHubHTTPError):
        return f"HTTP {error.response.status_code} {error.server_message or ''}".strip()
    return f"{type(error).__name__}: {error}"
