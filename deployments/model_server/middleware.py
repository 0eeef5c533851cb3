"""What each request passes before any route sees it: the key, the limits on its body, and the
counts that `/metrics` reports."""

import asyncio
import base64
import re
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

import prometheus_client as prometheus
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.model_server import ServerLimits
from sft_core.objectives.base import Prediction
from sft_core.serving.queries import Answers

RETRY_SOON = {"Retry-After": "1"}

_OPEN = ("/health",)
_ROUTES = (
    "/v1/predict",
    "/v1/chat/completions",
    "/v1/models",
    "/get_reward",
    "/health",
    "/metrics",
)
_STRING_OR_SEPARATOR = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[,\[{]', re.DOTALL)
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
_CLIENT_LEFT = 499
"""nginx's status for a request whose client did not wait."""


class RequestGuard:
    """Middleware that refuses a request without the key, or whose body is too large or slow."""

    def __init__(self, app: ASGIApp, key: str | None, limits: ServerLimits) -> None:
        self._app, self._key, self._limits = app, key, limits
        self._held = 0
        """The bytes of the bodies of all unanswered requests."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request, body = Request(scope, receive), bytearray()
        try:
            self._check_key(scope["path"], request.headers)
            await self._read(request, body)
            self._check_values(body)
            unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

            async def replay() -> Message:
                return unread.pop() if unread else await receive()

            await self._app(scope, replay, send)
        except HTTPException as refusal:
            reply = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
            await reply(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            self._held -= len(body)

    def _check_key(self, path: str, headers: Headers) -> None:
        if not self._key or path in _OPEN:
            return
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        given = credentials.strip().encode("latin-1")
        if scheme.lower() == "basic":  # OpenRLHF sends no header, but its URL may hold a password.
            with suppress(ValueError):
                given = base64.b64decode(given).partition(b":")[2]
        if not secrets.compare_digest(given, self._key.encode()):
            message = "Send the server's key, as a bearer token or as the password."
            raise HTTPException(401, message, {"WWW-Authenticate": 'Basic realm="sft"'})

    def _check_values(self, body: bytearray) -> None:
        """Before the body is parsed. The first count is quick, but looks inside strings too."""
        most = self._limits.values
        if sum(map(body.count, b",[{")) > most:
            # A value has one separator before it, and may be a string with a key.
            marks = islice(_STRING_OR_SEPARATOR.finditer(body), 3 * most + 3)
            if sum(body[each.start()] != ord('"') for each in marks) > most:
                raise HTTPException(413, f"A body may have {most:,} JSON values at most.")

    async def _read(self, request: Request, body: bytearray) -> None:
        limits = self._limits
        too_large = HTTPException(413, f"A body may have {limits.body_bytes:,} bytes at most.")
        if int(request.headers.get("content-length", 0)) > limits.body_bytes:
            raise too_large
        try:
            async with asyncio.timeout(limits.body_seconds):
                async for chunk in request.stream():
                    body += chunk
                    self._held += len(chunk)
                    if len(body) > limits.body_bytes:
                        raise too_large
                    if chunk and self._held > max(limits.queued_bytes, len(body)):
                        raise HTTPException(429, "Too much text is waiting. Try again.", RETRY_SOON)
        except TimeoutError:
            message = f"The body did not arrive within {limits.body_seconds:g} seconds."
            raise HTTPException(408, message, {"Connection": "close"}) from None


class ServerMetrics:
    """What `/metrics` reports."""

    def __init__(self) -> None:
        self.registry = own = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=own)
        counter, gauge, histogram = prometheus.Counter, prometheus.Gauge, prometheus.Histogram
        self.requests = counter("sft_requests", "Requests", ["route", "status"], registry=own)
        self.seconds = histogram(
            "sft_request_seconds", "Time to answer", ["route"], buckets=_SECONDS, registry=own
        )
        self.queued_rows = gauge("sft_queued_rows", "Rows of unanswered requests", registry=own)
        self._rows = counter("sft_rows", "Rows answered or rejected", ["outcome"], registry=own)
        self._batch_rows = histogram(
            "sft_batch_rows", "Rows in a batch", buckets=[4**n for n in range(6)], registry=own
        )
        self._tokens = counter("sft_prompt_tokens", "Tokens of scored prompts", registry=own)
        self._positions = counter("sft_positions", "Positions computed for them", registry=own)
        self.model = prometheus.Info("sft_model", "The model that is loaded", registry=own)

    def count_batch(self, answers: Answers) -> None:
        self._batch_rows.observe(len(answers.predictions))
        self._tokens.inc(answers.tokens)
        self._positions.inc(answers.positions)

    def count_rows(self, predictions: Sequence[Prediction]) -> None:
        rejected = sum("rejected" in each for each in predictions)
        self._rows.labels("rejected").inc(rejected)
        self._rows.labels("answered").inc(len(predictions) - rejected)


class RequestTimer:
    """Middleware that counts and times every request."""

    def __init__(self, app: ASGIApp, metrics: ServerMetrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.monotonic(), _CLIENT_LEFT

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting_status)
        except Exception:
            status = 500
            raise
        finally:
            route = scope["path"] if scope["path"] in _ROUTES else "other"
            self._metrics.requests.labels(route, status).inc()
            self._metrics.seconds.labels(route).observe(time.monotonic() - started)
