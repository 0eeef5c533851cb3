"""What `/metrics` reports."""

import time
from collections.abc import Sequence

import prometheus_client as prometheus
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sft_core.loaded.queries import Answers, Prediction

CLIENT_LEFT = 499
"""nginx's status for a request whose client did not wait."""

_ROUTES = ("/v1/predict", "/get_reward", "/health", "/metrics")
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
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


class Measured:
    """Middleware that counts and times every request."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.monotonic(), CLIENT_LEFT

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
