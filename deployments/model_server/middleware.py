"""What each request passes before any route sees it: the key, and the limits on its body."""

import asyncio
import base64
import re
import secrets
from contextlib import suppress
from itertools import islice

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.model_server.limits import ServerLimits

RETRY_SOON = {"Retry-After": "1"}

_OPEN = ("/health",)
_STRING_OR_SEPARATOR = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[,\[{]', re.DOTALL)


class RequestGuard:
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
