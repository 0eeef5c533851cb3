"""Failures that come with their own explanation, and so need no traceback."""

import errno
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

from sft_core.base.redaction import redacted

MAKE_ROOM = "Run `sft gc` or make room, and retry; finished steps and checkpoints are kept."


class Failure(Exception):
    """A step cannot finish, and trying again at once would not help."""

    exit_status = 1

    def __str__(self) -> str:
        """The message, which may come in parts, with any tokens and URL credentials removed."""
        return redacted("".join(map(str, self.args)))


class BadInput(Failure):
    """A setting or the data is wrong. The message names the key, or the file and row."""

    exit_status = 2


class SettingKey(str):
    """A setting's key as a part of its own in a `BadInput`, which `key_known_as` can exchange."""


class Crash(Failure):
    """A worker has raised an error that it would raise again."""


class Transient(Failure):
    """A failure worth retrying, such as a dropped connection or a crashed worker."""


class Unavailable(Transient):
    """Another host is down, slow or rate-limiting. Any step retries this, with long pauses."""


class Unusable(Exception):
    """One row cannot be used. It is set aside with this reason, and the step goes on."""


class Excused(Unusable):
    """That is no fault of the data, so the row does not count towards `data.max_rejected`."""


@contextmanager
def key_known_as(key: str, name: str) -> Iterator[None]:
    """Make errors about the setting `key` call it `name`, under which the user gave its value."""
    try:
        yield
    except BadInput as error:
        parts = (
            SettingKey(name) if isinstance(part, SettingKey) and part == key else part
            for part in error.args
        )
        error.args = tuple(parts)
        raise


def explained(error: BaseException) -> BaseException:
    """Turn a full or unwritable disk into a `Failure` with advice. Return any other error as is."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Failure(f"{error}. {MAKE_ROOM}")
    if isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES):
        return Failure(f"{error}. Fix that and retry; finished steps are kept.")
    return error


def did_you_mean(word: str, known: Iterable[str]) -> str:
    nearest = get_close_matches(word, list(known), n=1, cutoff=0)
    return f"Did you mean {nearest[0]}?" if nearest else ""


def listing(names: Collection[str], most: int = 20) -> str:
    """The first `most` names, quoted for a message. A nested file may have thousands of columns."""
    shown = ", ".join(excerpt(name, 40) for name in list(names)[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")


def file_listing(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more files" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def excerpt(value: object, width: int = 60) -> str:
    """A user's value, quoted, on one line and short enough for a message."""
    text = redacted(repr(value))  # Redact first: a truncated URL might not be recognized.
    return text if len(text) <= width else text[: width - 1] + "…"
