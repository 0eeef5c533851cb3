"""The one policy for every remote call: its timeout, and which faults are worth another try."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from sft_core.base.errors import BadInput

RATE_WINDOW_SECONDS = 300
"""The Hub counts requests in fixed windows of this length."""

_LONGEST_REASON = 300
_NUMBER, _UNITS = r"\d{1,9}(?:\.\d+)?", {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_DURATION = re.compile(f"({_NUMBER})({'|'.join(_UNITS)})")


def timeout() -> float:
    """The seconds for which a connection may be silent. A transfer that progresses has no limit."""
    # A user with a slow mirror will already have raised the Hub client's own timeout.
    configured = os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT", "")
    default = max(120, int(configured) if configured.isdecimal() else 0)
    return max(_seconds("SFT_TIMEOUT_SECONDS", str(default)))


def long_timeout() -> float:
    """The longer timeout, in seconds, for a call that shows no progress until it has finished."""
    return 5 * timeout()


def retry_delays() -> tuple[float, ...]:
    """The seconds to wait before each retry. By default, the last is a whole rate-limit window."""
    return _seconds("SFT_RETRY_SECONDS", f"2,10,30,120,{RATE_WINDOW_SECONDS}")


@dataclass(frozen=True)
class Fault:
    """What went wrong with one call, whichever library made it."""

    status: int | None
    """The HTTP status, or None if the response was missing or incomplete."""
    reason: str = ""

    @classmethod
    def unanswered(cls, error: BaseException) -> "Fault":
        return cls(None, f"{type(error).__name__}: {error}".removesuffix(": "))

    @property
    def is_retryable(self) -> bool:
        return self.status is None or self.status in (408, 425, 429) or self.status >= 500

    def __str__(self) -> str:
        reason = " ".join(self.reason.split())
        reason = reason if len(reason) <= _LONGEST_REASON else reason[:_LONGEST_REASON] + "…"
        return ": ".join(filter(None, (f"HTTP {self.status}" if self.status else "", reason)))


class Backoff:
    """Decides whether one request is tried again, and after what pause. The caller does the
    waiting, in a thread or in an event loop.

    It is given up after `most_tries`, unless the host is only limiting our rate.
    """

    def __init__(self, most_tries: float = math.inf) -> None:
        self._delays, self._most_tries, self._tries = iter(retry_delays()), most_tries, 0

    def pause_after(self, fault: Fault, asked: float = 0) -> float | None:
        """The seconds to wait, or None to give up. `asked` is the response's `retry_after`."""
        self._tries += 1
        if not fault.is_retryable or (fault.status != 429 and self._tries >= self._most_tries):
            return None
        delay = next(self._delays, None)
        return delay and max(delay, min(asked, RATE_WINDOW_SECONDS))


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds for which a response asks us to wait, or 0. Without a `Retry-After`, OpenAI says
    when each limit that is used up will be reset, as in `6m0s`."""
    for name, unit in (("Retry-After-Ms", "ms"), ("Retry-After", "s")):
        if re.fullmatch(_NUMBER, value := headers.get(name, "").strip()):
            return float(value) * _UNITS[unit]
    resets = {
        kind: sum(float(count) * _UNITS[unit] for count, unit in _DURATION.findall(reset))
        for kind in ("requests", "tokens")
        if (reset := headers.get(f"x-ratelimit-reset-{kind}"))
    }
    used_up = [
        it for kind, it in resets.items() if headers.get(f"x-ratelimit-remaining-{kind}") == "0"
    ]
    return max(used_up, default=resets.get("tokens", 0))


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that it was raised from."""
    while error:
        yield error
        error = error.__cause__


def _seconds(variable: str, default: str) -> tuple[float, ...]:
    text = os.environ.get(variable) or default
    with suppress(ValueError):
        seconds = tuple(map(float, text.split(",")))
        if all(0 < each < math.inf for each in seconds):
            return seconds
    raise BadInput(f"{variable} should be seconds above 0, such as {default}, and not {text!r}.")
