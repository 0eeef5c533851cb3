"""`RequestQueue`: between the server's routes and its model."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from deployments.model_server import ServerLimits
from deployments.model_server.middleware import RETRY_SOON, ServerMetrics
from sft_core.objectives.base import Prediction
from sft_core.serving.batching import Order
from sft_core.serving.queries import Asked
from sft_core.serving.service import ModelService, Served

Reading = Callable[[Served], Iterable[Asked]]


class RequestQueue:
    """Takes a request's rows from the event loop to the model, within the server's limits."""

    def __init__(self, service: ModelService, limits: ServerLimits, metrics: ServerMetrics) -> None:
        self.service, self._limits, self._metrics = service, limits, metrics
        # With one thread, no model is replaced between reading a request's rows and queueing them.
        self._thread, self._queued = ThreadPoolExecutor(1), 0
        self._following = self._thread.submit(service.follow)
        metrics.queued_rows.set_function(lambda: self._queued)

    async def answer(
        self, request: Request, count: int, read: Reading
    ) -> tuple[Served, list[Prediction]]:
        """The predictions for the `count` rows that `read` gives, all from one model."""
        if count > (most := min(self._limits.rows, self._limits.queued_rows)):
            raise HTTPException(413, f"A request may have {most:,} rows, and this has {count:,}.")
        if self._queued + count > self._limits.queued_rows:
            raise HTTPException(429, f"{self._queued:,} rows are waiting. Try again.", RETRY_SOON)
        self._queued += count
        answering = asyncio.ensure_future(self._answer(read))
        leaving = asyncio.ensure_future(request.receive())  # After the body, only a disconnect.
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not answering.done():
                raise ClientDisconnect
            return answering.result()
        finally:
            self._queued -= count
            answering.cancel()
            leaving.cancel()

    async def check_health(self, seconds: float) -> None:
        """Look for a new champion, but wait no longer than this for it to load."""
        if self._following.done():
            self._following = self._thread.submit(self.service.follow)
        await asyncio.to_thread(wait, [self._following], seconds)
        if self.service.fault:
            raise HTTPException(503, self.service.fault, RETRY_SOON)

    async def _answer(self, read: Reading) -> tuple[Served, list[Prediction]]:
        served, order = await asyncio.wrap_future(self._thread.submit(self._submit, read))
        predictions = await asyncio.wrap_future(order)
        self._metrics.count_rows(predictions)
        return served, predictions

    def _submit(self, read: Reading) -> tuple[Served, Order]:
        self.service.follow()
        served = self.service.served
        return served, self.service.submit(list(read(served)))
