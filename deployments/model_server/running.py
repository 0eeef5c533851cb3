"""Listening, serving, and stopping."""

import asyncio
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address

import uvicorn

from deployments.model_server.app import Metrics, make_app
from deployments.model_server.limits import ServerLimits
from sft_core.base.errors import BadInput
from sft_core.base.redaction import MODEL_KEY_VARIABLE
from sft_core.serving.locate import Locator
from sft_core.serving.policy import Policy
from sft_core.serving.service import ModelService

log = logging.getLogger("sft_core")

# Longer than clients keep an idle connection, so that none sends into one that is being closed.
_KEEP_ALIVE_SECONDS = 75
_BACKLOG = 4096


class _Server(uvicorn.Server):
    """With uvicorn's own limit on stopping, it still waits to send an error to a client that does
    not read. Cutting the connections ends every request, as if its client had left."""

    def __init__(self, config: uvicorn.Config, stop_seconds: float) -> None:
        super().__init__(config)
        self._stop_seconds = stop_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._stop_seconds, self._cut_connections)
        await super().shutdown(sockets)

    def _cut_connections(self) -> None:
        for connection in (left := list(self.server_state.connections)):
            connection.transport.abort()
        log.warning(
            "Connections cut after %g s (--max-stop-seconds): %d", self._stop_seconds, len(left)
        )


def serve_model(
    locator: Locator,
    host: str,
    port: int,
    devices: Sequence[int] | None,
    limits: ServerLimits,
    policy: Policy | None,
) -> None:
    key, metrics = os.environ.get(MODEL_KEY_VARIABLE, "").strip() or None, Metrics()
    # uvicorn takes these over. Once it has answered what it accepted, it raises them again.
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, lambda *_: sys.exit(0))
    _allow_many_connections()
    with (
        _bound(host, port, key) as listener,
        ModelService(locator, "server", devices, metrics.count_batch) as resident,
    ):
        log.info("Loading %s", resident.served.tag)
        resident.load()
        config = uvicorn.Config(
            make_app(resident, metrics, key, limits, policy),
            lifespan="off",
            ws="none",
            log_level="warning",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            backlog=_BACKLOG,
        )
        listener.listen(_BACKLOG)
        address = f"[{host}]" if ":" in host else host
        follows = "" if locator.version() is None else ", and whichever model is promoted next"
        url = f"http://{address}:{listener.getsockname()[1]}"
        log.info("Serving %s%s, at %s (see %s/docs)", resident.served.tag, follows, url, url)
        _Server(config, limits.stop_seconds).run([listener])


def _bound(host: str, port: int, key: str | None) -> socket.socket:
    """Bound before the model loads, so that a port in use is told at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        if not key and not ip_address(address[0]).is_loopback:
            raise BadInput(
                f"Other machines can reach {host}, so the server needs a key. Set "
                f"{MODEL_KEY_VARIABLE}, for example to the output of `openssl rand -hex 16`."
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise BadInput(f"Cannot listen on {host}, port {port}: {error}") from None
    return listener


def _allow_many_connections() -> None:
    """OpenRLHF opens one for each sample, and the usual limit is 1,024 files."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
