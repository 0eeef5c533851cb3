"""`Desk`: takes a request's rows from the event loop to the model, within the limits."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from deployments.model_server.guard import RETRY_SOON
from deployments.model_server.limits import Limits
from deployments.model_server.metrics import Metrics
from sft_core.loaded.batching import Order
from sft_core.loaded.queries import Asked, Prediction
from sft_core.loaded.resident import Resident, Served

Reading = Callable[[Served], Iterable[Asked]]


class Desk:
    def __init__(self, resident: Resident, limits: Limits, metrics: Metrics) -> None:
        self.resident, self._limits, self._metrics = resident, limits, metrics
        # With one thread, no model is replaced between reading a request's rows and queueing them.
        self._thread, self._queued = ThreadPoolExecutor(1), 0
        self._following = self._thread.submit(resident.follow)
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
            self._following = self._thread.submit(self.resident.follow)
        await asyncio.to_thread(wait, [self._following], seconds)
        if self.resident.fault:
            raise HTTPException(503, self.resident.fault, RETRY_SOON)

    async def _answer(self, read: Reading) -> tuple[Served, list[Prediction]]:
        served, order = await asyncio.wrap_future(self._thread.submit(self._submit, read))
        predictions = await asyncio.wrap_future(order)
        self._metrics.count_rows(predictions)
        return served, predictions

    def _submit(self, read: Reading) -> tuple[Served, Order]:
        self.resident.follow()
        served = self.resident.served
        return served, self.resident.submit(list(read(served)))
