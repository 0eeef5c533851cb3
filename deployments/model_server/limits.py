"""The server's limits. Importable at once, for the command's `--help`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 16 << 20
    rows: int = 1024
    """In one request."""
    queued_rows: int = 16_384
    """In all unanswered requests. OpenRLHF may send every sample of a step at once."""
    queued_bytes: int = 512 << 20
    body_seconds: float = 30
    """For a body to arrive. Without it, one stalled client would keep the server from stopping."""
    new_tokens: int = 4096
