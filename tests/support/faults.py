"""A server on loopback that fails as real ones do. The Hub, the webhook and the web build on it."""

import json
import math
import re
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

FOR_GOOD = 10_000
"""As the length of a list of faults."""


@dataclass
class Page:
    """A proxy's own error, which is HTML."""

    status: int


@dataclass
class Refusal:
    status: int
    reason: str


@dataclass
class Window:
    """A rate limit: 429 from the first request until so many seconds later."""

    seconds: float

    @cached_property
    def end(self):
        return time.monotonic() + self.seconds


class FaultyServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, handler, port=0):
        super().__init__(("127.0.0.1", port), handler)
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.faults: dict[str, list] = {}
        """A route's name → what its next requests meet: a status, one of the classes above, an
        `Event` that holds the request until it is set, or a word. "dropped" hangs up, "stalled"
        never answers, "lost" does the work and hangs up, "cut" hangs up halfway through the answer,
        and "frozen" falls silent there. `ROUTE FILE` names the route for one file."""
        self.asked, self.met = Counter(), 0
        """Requests by route, and how many of them all have met a fault."""
        self.closing, self._turn = threading.Event(), threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # A client that has given up.
            super().handle_error(request, address)

    def next_fault(self, *names):
        with self._turn:
            return self._next_fault(names)

    def _next_fault(self, names):
        for name in names:
            self.asked[name] += 1
        faults = next(filter(None, map(self.faults.get, names)), [None])
        if isinstance(fault := faults.pop(0), Window):
            fault = fault if time.monotonic() < fault.end else None
            faults[:0] = [fault] if fault else []
        self.met += fault is not None
        return fault


class Handler(BaseHTTPRequestHandler):
    ROUTES = ()
    """A method's name, and the paths that it answers with a status, content and headers."""

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path)
        routes = ((name, re.fullmatch(pattern, path)) for name, pattern in self.ROUTES)
        name, match = next(((name, match) for name, match in routes if match), (None, None))
        self.fault = match and self.server.next_fault(f"{name} {path.rpartition('/')[2]}", name)
        match self.fault:
            case int(status):
                return self.send(status, {"error": "a fault made by the test"})
            case Refusal(status, reason):
                return self.send(status, {"error": reason}, {"X-Error-Message": reason})
            case Page(status):
                page = b"<html><h1>The request could not be satisfied.</h1></html>"
                return self.send(status, page, {"Content-Type": "text/html"})
            case Window() as window:
                left = math.ceil(window.end - time.monotonic())
                return self.send(429, {"error": "rate limit"}, self.rate_headers(left))
            case "dropped":
                return None
            case "stalled":
                return self.server.closing.wait()
            case threading.Event() as release:
                release.wait()
        answer = self.answer(name, match.groupdict()) if match else (404, {"error": "no route"})
        return None if self.fault == "lost" else self.send(*answer)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

    def answer(self, route, parts):
        return getattr(self, route)(parts)

    def rate_headers(self, seconds_left):
        return {"Retry-After": seconds_left}

    def send(self, status, content, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            is_whole = self.fault not in ("cut", "frozen")
            self.wfile.write(content if is_whole else content[: len(content) // 2])
            if self.fault == "frozen":
                self.server.closing.wait()

    def log_message(self, *_):
        pass
