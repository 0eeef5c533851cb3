"""sft's own Prefect server, and `sft serve`, which keeps it and a runner up.

The server is on loopback and behind a password, since whoever reaches a Prefect server can run code
as the user who serves its deployments. It ends with the process that started it.

Nothing here imports Prefect, which takes seconds, so `sft env` and `sft status` answer at once.
"""

import logging
import os
import re
import secrets
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from sft_core.base.errors import BadInput, Failure
from sft_core.base.frozen import Document
from sft_core.base.locations import write_atomically
from sft_core.config.recipe import Request, Resolved, built_in_names, find_recipe
from sft_core.host.processes import guarded, last_lines, python_command
from sft_core.pipeline.tracks import resolve_in
from sft_core.store import Home

log = logging.getLogger("sft_core.serve")

SERVING = "serve"
"""The lock that `sft serve` holds for as long as it runs."""
DEFAULT_PORT = 4200

_START_SECONDS = 180
_HEAD_START_SECONDS = 2
_DATABASE_SETTING = re.compile("PREFECT_.*DATABASE_(CONNECTION_URL|DRIVER)")


@dataclass(frozen=True)
class PrefectServer:
    url: str
    login: str
    has_failed: Callable[[], bool] = bool
    """Whether the server died or lost its database. Only the process that started it can tell."""

    @property
    def environment(self) -> dict[str, str]:
        return {
            "PREFECT_API_URL": f"{self.url}/api",
            "PREFECT_API_AUTH_STRING": self.login,
            "PREFECT_UI_URL": ui_of(self.url),
        }

    def is_up(self) -> bool:
        """Whether the server answers and accepts our password."""
        with suppress(httpx.TransportError):
            return self._request("GET", "/admin/version").is_success
        return False

    def post(self, route: str, body: dict[str, Any]) -> Any:
        """Ask the API, without the seconds that importing Prefect's client takes."""
        return self._request("POST", route, json=body, timeout=30).raise_for_status().json()

    def _request(self, method: str, route: str, **options: Any) -> httpx.Response:
        user, _, password = self.login.partition(":")
        # It is plain HTTP, and loading the certificates would take longer than the request.
        options |= {"auth": (user, password), "trust_env": False, "verify": False}
        return httpx.request(method, f"{self.url}/api{route}", **options)


class Address(Document):
    url: str


def serve(home: Home, recipes: Sequence[str], demo: bool, port: int) -> None:
    """Run the server and the runner (`runner.py`, which starts the flow runs) until told to stop.

    If either dies, both start again, since a runner stops acting on cancellations once its server
    has restarted. The runs go down with the runner, and are resumed from their checkpoints.
    """
    if home.is_locked(SERVING):
        raise BadInput(f"`sft serve` is already running for {home.root}. `sft env` says where.")
    with home.lock(SERVING):
        names = deployable(recipes, demo)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        command = python_command("-m", "deployments.runner", str(demo), *names)
        while True:
            lost = _serve_once(home, command, port)
            log.warning("The %s died, and is started again", lost)


def _serve_once(home: Home, runner_command: list[str], port: int) -> str:
    """Run the server and the runner until one of them dies, and return which."""
    address = address_file(home)
    address.unlink(missing_ok=True)
    with started_server(home, port, for_one_run=False) as server:
        environment = server.environment | run_environment(home)
        with guarded(runner_command, environment) as runner:
            try:
                while not server.has_failed():
                    if runner.poll() is None:
                        time.sleep(0.5)
                    elif address.exists():
                        return "runner"
                    else:
                        raise Failure("The recipes could not be served; the reason is above.")
                return "Prefect server"
            finally:
                address.unlink(missing_ok=True)


def deployable(recipes: Sequence[str], demo: bool) -> dict[str, Resolved]:
    """The resolved recipes, keyed by the flow's `recipe`: a built-in name or absolute path."""
    names = [
        recipe if recipe in built_in_names() else str(find_recipe(recipe, Path.cwd()))
        for recipe in recipes or built_in_names()
    ]
    found = {name: resolve_in(Home.default(), Request(recipe=name, demo=demo)) for name in names}
    recipe_names = [each.recipe.name for each in found.values()]
    if duplicates := {name for name in recipe_names if recipe_names.count(name) > 1}:
        raise BadInput(f"Two of the recipes are named {min(duplicates)}. Give one another `name`.")
    return found


def run_environment(home: Home) -> dict[str, str]:
    """What a deployment's runs need in order to find the store and relative paths."""
    return {"SFT_HOME": str(home.root), "SFT_START_FOLDER": str(Path.cwd())}


@contextmanager
def started_server(home: Home, port: int, *, for_one_run: bool) -> Iterator[PrefectServer]:
    """A new server, for the block. One that is for one run has neither a UI nor a scheduler."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        message = f"Port {port} cannot be used ({error.strerror}). Pass another --port."
        raise BadInput(message) from None
    server = PrefectServer(f"http://127.0.0.1:{port}", _login(home))
    log_file = home.prefect / "server.log"
    environment = {
        **server.environment,
        "PREFECT_HOME": str(home.prefect),
        "PREFECT_SERVER_API_AUTH_STRING": server.login,
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": server.url,
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_UI_STATIC_DIRECTORY": str(home.prefect / "ui"),
        "PREFECT_SERVER_UI_ENABLED": str(not for_one_run),
        "PREFECT_SERVER_SERVICES_SCHEDULER_ENABLED": str(not for_one_run),
        # It would fail a run that the Pause dialog has promised to resume. See `Resumer`.
        "PREFECT_SERVER_SERVICES_PAUSE_EXPIRATIONS_ENABLED": "false",
    }
    database = home.prefect / "prefect.db"
    if re.search("[?%]", str(home.root)) and not any(map(_DATABASE_SETTING.match, os.environ)):
        # Prefect puts the path in a URL without escaping `?` and `%`.
        database_url = f"sqlite+aiosqlite:///{quote(str(database))}"
        environment["PREFECT_SERVER_DATABASE_CONNECTION_URL"] = database_url
    command = python_command("-m", "deployments.web", str(home.root), str(port))
    with ExitStack() as stack:
        # Two servers that migrate one database at once would both fail.
        with home.lock("server-start", "another Prefect server to start"):
            process = stack.enter_context(guarded(command, environment, log_file, grace_seconds=10))
            deadline = time.monotonic() + _START_SECONDS
            while not server.is_up():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise Failure(f"The Prefect server did not start:\n{last_lines(log_file)}")
                time.sleep(0.2)
        inode = _inode(database)
        # A server whose database is deleted stays up, and answers every request with an error.
        yield replace(
            server, has_failed=lambda: process.poll() is not None or _inode(database) != inode
        )


def ui_of(url: str) -> str:
    """The UI's address. Without /v2, Prefect's older UI opens, and forgets the link at login."""
    return f"{url}/v2"


def served(home: Home) -> PrefectServer | None:
    """The server of `sft serve`, if it is up."""
    address = Address.at(address_file(home))
    server = PrefectServer(address.url, _login(home)) if address else None
    return server if server and server.is_up() else None


def await_served(home: Home) -> PrefectServer:
    """Wait for the server of `sft serve`. In `sft serve & sft env`, it may not have begun yet."""
    deadline = time.monotonic() + _HEAD_START_SECONDS
    while not (server := served(home)):
        if time.monotonic() > deadline and not home.is_locked(SERVING):
            raise Failure(f"No server is running for {home.root}. Start one with `sft serve`.")
        time.sleep(0.2)
    return server


def address_file(home: Home) -> Path:
    """The file with the URL of `sft serve`. It is written once the deployments can be run."""
    return home.prefect / "address.json"


def _inode(file: Path) -> int | None:
    with suppress(FileNotFoundError):
        return file.stat().st_ino
    return None


def _login(home: Home) -> str:
    """The `user:password`, created on first use. Its folder, with the database, is private."""
    file = home.prefect / "password"
    with home.lock("password"):
        if not file.exists():
            home.prefect.mkdir(mode=0o700, exist_ok=True)
            write_atomically(file, f"sft:{secrets.token_urlsafe(24)}\n", mode=0o600)
    return file.read_text().strip()
