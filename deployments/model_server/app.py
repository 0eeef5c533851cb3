"""The model server: it listens, queues each request's rows for the model, and stops gracefully.

`/docs` shows the routes, from the types and docstrings here.
"""

import asyncio
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from ipaddress import ip_address
from typing import Annotated, Any, Self

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field, model_validator

from deployments.model_server import ServerLimits, completions
from deployments.model_server.middleware import (
    RETRY_SOON,
    RequestGuard,
    RequestTimer,
    ServerMetrics,
)
from deployments.model_server.queue import RequestQueue
from sft_core.base.errors import BadInput, Failure
from sft_core.base.redaction import MODEL_KEY_VARIABLE
from sft_core.serving.locate import Locator
from sft_core.serving.policy import Policy
from sft_core.serving.queries import numbered, with_max_new_tokens
from sft_core.serving.service import ModelService

log = logging.getLogger("sft_core")

# Longer than clients keep an idle connection, so that none sends into one that is being closed.
_KEEP_ALIVE_SECONDS = 75
_BACKLOG = 4096
_SECONDS_TO_FOLLOW = 0.5
_MOST_PROBLEMS, _MOST_KEYS = 5, 100
_ROW = {"question": "What is 7 + 5?", "solution": "7 + 5 = 12. The answer is 12."}


class PredictRequest(BaseModel, extra="forbid"):
    rows: list[Any] = Field(description="Rows as `sft predict` reads them.", examples=[[_ROW]])
    max_new_tokens: Annotated[int, Field(ge=1, le=ServerLimits.new_tokens)] | None = Field(
        None, description="For a chat model, by default 256, or a critic.", examples=[None]
    )

    @model_validator(mode="before")
    @classmethod
    def _few_keys(cls, body: Any) -> Any:
        """Each unknown key would get an error of its own."""
        if isinstance(body, dict) and len(body) > _MOST_KEYS:
            raise ValueError("the body should have only `rows`, and perhaps `max_new_tokens`")
        return body


class PredictReply(BaseModel):
    model: str = Field(description="The tag of the model that answered.")
    predictions: list[dict[str, Any]] = Field(
        description="One for each row, in order. That of an unusable row says why, in `rejected`."
    )


class RewardRequest(BaseModel):
    query: list[str] = Field(
        description="Each prompt and its response, with the policy's special tokens.",
        examples=[[f"{_ROW['question']}\n{_ROW['solution']}<|endoftext|>"]],
        fail_fast=True,  # An error takes a kilobyte, and there may be one for every item.
    )
    prompts: list[str] = Field(examples=[[f"{_ROW['question']}\n"]], fail_fast=True)
    labels: list[Any] | None = Field(None, examples=[["12"]])
    plain_text: bool = Field(
        False,
        description="Each prompt is the question as it was before the policy's chat template, and "
        "each response was decoded without special tokens.",
    )

    @model_validator(mode="after")
    def _a_prompt_for_each_query(self) -> Self:
        if len(self.query) != len(self.prompts):
            raise ValueError("query and prompts should be of one length")
        return self


class RewardReply(BaseModel):
    rewards: list[float] = Field(description="Each `score`, or 0 for a response with no solution.")
    scores: list[float] = Field(description="The same.")
    extra_logs: dict[str, Any] = {}
    model: str = Field(description="The tag of the model that answered.")


class Health(BaseModel):
    model: str = Field(description="The tag of the model that is loaded.")
    replicas: int
    behind: str | None = Field(description="Why that is not the champion, if it should be.")


class ErrorReply(BaseModel):
    detail: str


_REFUSALS: dict[int | str, dict[str, Any]] = {
    status: {"model": ErrorReply, "description": description}
    for status, description in {
        401: "The key is missing or wrong.",
        413: "The body is too large, or has too many rows.",
        422: "The body does not have this form, or a reward cannot be given for its prompt.",
        429: "The queue is full. Try again.",
        503: "The model's process has run out of memory, died, or cannot be started. Try again.",
    }.items()
}


def serve_model(
    locator: Locator,
    host: str,
    port: int,
    devices: Sequence[int] | None,
    limits: ServerLimits,
    policy: Policy | None,
    on_loaded: Callable[[], object],
) -> None:
    key, metrics = os.environ.get(MODEL_KEY_VARIABLE, "").strip() or None, ServerMetrics()
    # uvicorn takes these over. Once it has answered what it accepted, it raises them again.
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, lambda *_: sys.exit(0))
    _allow_many_connections()
    with (
        _bound(host, port, key) as listener,
        ModelService(locator, "server", devices, metrics.count_batch) as service,
    ):
        log.info("Loading %s", service.served.tag)
        service.load()
        on_loaded()
        config = uvicorn.Config(
            make_app(service, metrics, key, limits, policy),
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
        log.info("Serving %s%s, at %s (see %s/docs)", service.served.tag, follows, url, url)
        _Server(config, limits.stop_seconds).run([listener])


def make_app(
    service: ModelService,
    metrics: ServerMetrics,
    key: str | None,
    limits: ServerLimits,
    policy: Policy | None = None,
) -> FastAPI:
    app = FastAPI(title="sft serve-model", version=version("sft"), redoc_url=None)
    app.add_middleware(RequestGuard, key=key, limits=limits)
    app.add_middleware(RequestTimer, metrics=metrics)
    app.exception_handler(RequestValidationError)(_explain)
    app.exception_handler(Failure)(_refuse)
    queue = RequestQueue(service, limits, metrics)

    @app.post("/v1/predict", responses=_REFUSALS)
    async def predict(body: PredictRequest, request: Request) -> PredictReply:
        """The model's answer for each row."""
        served, predictions = await queue.answer(
            request,
            len(body.rows),
            lambda it: with_max_new_tokens(it.reader.of_records(body.rows), body.max_new_tokens),
        )
        return PredictReply(model=served.tag, predictions=numbered(predictions))

    app.include_router(completions.chat_routes(queue))

    @app.post("/get_reward", responses=_REFUSALS)
    async def get_reward(body: RewardRequest, request: Request) -> RewardReply:
        """Rewards, in the protocol of OpenRLHF's remote reward model."""
        served, predictions = await queue.answer(
            request,
            len(body.query),
            lambda it: it.rewarder.of_queries(
                body.query, body.prompts, body.labels or (), policy, body.plain_text
            ),
        )
        rewards = served.rewarder.rewards(predictions)
        return RewardReply(rewards=rewards, scores=rewards, model=served.tag)

    @app.get("/health", responses={503: _REFUSALS[503]})
    async def health() -> Health:
        """Which model is loaded. This needs no key."""
        await queue.check_health(_SECONDS_TO_FOLLOW)
        return Health(model=service.served.tag, replicas=service.replicas, behind=service.behind)

    @app.get("/metrics", response_class=Response)
    async def report_metrics() -> Response:
        """Counts of requests, rows and tokens, in Prometheus' text format."""
        metrics.model.info({"tag": service.served.tag})
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _refuse(request: Request, failure: Failure) -> Response:
    detail, is_theirs = (
        str(failure).encode(errors="replace").decode(),
        isinstance(failure, BadInput),
    )
    status, headers = (422, None) if is_theirs else (503, RETRY_SOON)
    if request.url.path != completions.ROUTE:
        return JSONResponse({"detail": detail}, status, headers)
    error = {"message": detail, "type": "invalid_request_error" if is_theirs else "server_error"}
    return JSONResponse({"error": error}, 400 if is_theirs else status, headers)


async def _explain(request: Request, error: RequestValidationError) -> Response:
    """FastAPI's own reply repeats the input, which may be megabytes long, or not valid JSON."""
    problems = [
        f"{'.'.join(map(str, each['loc']))[:80]}: {each['msg']}"
        for each in error.errors()[:_MOST_PROBLEMS]
    ]
    if "json" not in request.headers.get("content-type", ""):
        problems = ["Send JSON, with the header Content-Type: application/json"]
    return await _refuse(request, BadInput(f"{'; '.join(problems)}."))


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
