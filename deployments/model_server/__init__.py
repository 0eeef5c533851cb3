"""`sft serve-model`: one loaded model behind HTTP.

Only its limits are here, so that the command's `--help` can show them without importing the server.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class ServerLimits:
    body_bytes: int = 16 << 20
    rows: int = 1024
    """In one request."""
    queued_rows: int = 16_384
    """In all unanswered requests. OpenRLHF may send every sample of a step at once."""
    queued_bytes: int = 512 << 20
    body_seconds: float = 30
    """For a body to arrive."""
    stop_seconds: int = 30
    """For the accepted requests to be answered and read, once the server is told to stop."""
    new_tokens: int = 4096

    @property
    def values(self) -> int:
        """In a body's JSON. Parsed, each takes up to 30 times its three bytes of text."""
        return 256 * max(self.rows, ServerLimits.rows)
